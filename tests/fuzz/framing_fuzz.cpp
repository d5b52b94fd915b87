// Whatever bytes a peer sends, a TCP connection reads the same requests from them however they are cut, and nothing
// outside its seat; and an RDMA request that is accepted accounts for every byte of its SEND.
//
// The input is a byte that gives the size of the pieces, and the stream.
#include "fuzz.hpp"
#include "server/service.hpp"
#include "transport/server/framer.hpp"

using namespace dspark;
using namespace dspark::transport;

namespace {

constexpr MessageLimits kLimits{.request_bytes = 300, .reply_bytes = 100};

struct Outcome {
  std::vector<Greeting::Verdict> verdicts;
  std::string refusal;
  std::vector<std::vector<std::byte>> requests;
  std::vector<std::byte> sent;
  bool ended = false;

  bool operator==(const Outcome&) const = default;
};

void answer(Framer& framer, const Seat& seat, const Incoming& incoming, std::size_t piece_bytes, Outcome& outcome) {
  const Bytes message = incoming.message;
  REQUIRE(message.size() <= kLimits.request_bytes);
  outcome.requests.emplace_back(message.begin(), message.end());
  const Bytes reply = message.first(std::min<std::size_t>(message.size(), kLimits.reply_bytes));
  copy_bytes(reply, seat.reply.subspan(Seat::kMessageOffset));
  framer.frame_reply(reply.size(), {});
  for (Bytes unsent; !(unsent = framer.unsent()).empty();) {
    unsent = unsent.first(std::min(unsent.size(), piece_bytes));
    outcome.sent.insert(outcome.sent.end(), unsent.begin(), unsent.end());
    framer.sent(unsent.size());
  }
}

void serve(fuzz::Input& stream, std::size_t piece_bytes, Scheme scheme, MessageLimits granted, Bytes already_read,
           Outcome& outcome) {
  REQUIRE(granted.request_bytes <= kLimits.request_bytes && granted.reply_bytes <= kLimits.reply_bytes);
  std::vector<std::byte> requests(kLimits.request_bytes + Seat::kSpareBytes);
  std::vector<std::byte> replies(kLimits.reply_bytes + Seat::kSpareBytes);
  const Seat seat{0, requests, replies};
  Framer framer(scheme, granted, seat, already_read);
  for (;;) {
    Incoming incoming;
    const Activity activity = framer.next(incoming);
    outcome.ended = activity == Activity::ended;
    if (activity == Activity::request) {
      answer(framer, seat, incoming, piece_bytes, outcome);
      continue;
    }
    if (outcome.ended || stream.empty()) return;
    const MutableBytes space = framer.space();
    REQUIRE(!space.empty());
    const Bytes piece = stream.take_bytes(std::min(piece_bytes, space.size()));
    copy_bytes(piece, space);
    framer.received(piece.size());
  }
}

Outcome connect(fuzz::Input stream, std::size_t piece_bytes) {
  static worker::Figures figures;
  const Service service = server::dspark_service(figures);
  Greeting greeting(service, kLimits.request_bytes);
  Outcome outcome;
  while (!stream.empty()) {
    REQUIRE(greeting.wanted_bytes() > 0);
    const auto verdict = greeting.feed(stream.take_bytes(std::min(piece_bytes, greeting.wanted_bytes())));
    if (verdict == Greeting::Verdict::undecided) continue;
    outcome.verdicts.push_back(verdict);
    if (verdict == Greeting::Verdict::bad_frame) continue;
    if (verdict == Greeting::Verdict::stub) serve(stream, piece_bytes, Scheme::tcp, kLimits, greeting.held(), outcome);
    if (verdict == Greeting::Verdict::ofl) {
      const ofl::Hello hello = load<ofl::Handshake>(greeting.held()).hello;
      outcome.refusal = ofl::find_refusal(hello, service.name, kLimits);
      REQUIRE(std::all_of(outcome.refusal.begin(), outcome.refusal.end(), [](char c) { return c >= ' ' && c <= '~'; }));
      REQUIRE(ofl::make_refusal(hello, outcome.refusal).hello.text.back() == '\0');
      if (outcome.refusal.empty()) serve(stream, piece_bytes, Scheme::o1tcp, hello.limits, {}, outcome);
    }
    break;
  }
  return outcome;
}

void check_as_rdma_send(Bytes send) {
  ofl::RdmaRequest request;
  if (!ofl::parse_rdma_request(send, kLimits, request)) return;
  const std::size_t range_count = request.header.range_count;
  REQUIRE(range_count <= ofl::kMaxRanges && request.payload.size() <= kLimits.request_bytes);
  REQUIRE(sizeof(ofl::Header) + range_count * sizeof(ofl::ReplyRange) + request.payload.size() == send.size());
  std::uint64_t room_bytes = 0;
  for (std::size_t i = 0; i < range_count; ++i) room_bytes += request.ranges.at(i).bytes;
  REQUIRE(room_bytes == request.header.reply_capacity);
  const ofl::Header response = ofl::make_response(request.header, kLimits, request.payload.size(), {});
  REQUIRE(response.payload_bytes <= room_bytes && response.payload_bytes <= kLimits.reply_bytes);
  REQUIRE(ofl::answers(response, request.header) == (response.status == 0));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz::Input input(data, size);
  const std::size_t piece_bytes = 1 + input.take<std::uint8_t>();
  REQUIRE(connect(input, piece_bytes) == connect(input, size));
  check_as_rdma_send(input.take_rest());
  return 0;
}
