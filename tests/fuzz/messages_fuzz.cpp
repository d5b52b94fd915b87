// Whatever a client sends, the state machine answers it in a way that the client's own checks accept, and tells the
// drafter only of rows that the drafter was given.
//
// The input is a run of messages, each behind a byte of options and a u16 length.
#include <map>

#include "fuzz.hpp"
#include "worker/state_machine.hpp"

using namespace dspark;
using namespace dspark::protocol;
using Next = worker::StateMachine::Next;

namespace {

enum Option : std::uint8_t { kMendHeader = 1, kDrafterAway = 2, kDrafterThrows = 4, kDrafterRaves = 8, kRestart = 16 };

class Rig {
 public:
  void handle(std::uint8_t options, std::vector<std::byte> message) {
    if ((options & kMendHeader) != 0) mend_header(message);
    if ((options & kRestart) != 0) {
      machine_.forget_windows(machine_.spec());
      forget(~0U);
    }
    const auto session_before = machine_.session();
    const auto begun = machine_.begin(message, reply_, (options & kDrafterAway) != 0);
    forget(begun.reset_slots);
    const std::size_t reply_bytes = begun.next == Next::draft ? draft(options, message) : begun.reply_bytes;

    const auto reply = parse_header(reply_, reply_bytes);
    const Header request = parse_header(message, message.size()).value_or(Header{});
    REQUIRE(reply && reply->op == request.op && reply->seq == request.seq && reply->session == request.session);
    const bool describes_worker = request.op == Op::hello && reply->status <= FrameStatus::config_mismatch;
    REQUIRE(begun.next == Next::draft || reply->body_bytes == (describes_worker ? sizeof(HelloReply) : 0));
    REQUIRE(reply->status == FrameStatus::ok || (begun.next == Next::send && begun.reset_slots == 0));

    if (begun.next == Next::begin_session) drafter_->begin_session(0, machine_.session()->mode);
    const auto& session = machine_.session();
    if (begun.in_session) {
      REQUIRE(session && session->id != 0 && session->id == request.session && session->last_seq == request.seq);
      const bool same = session_before && session_before->id == session->id;
      REQUIRE(same ? request.seq > session_before->last_seq : request.op == Op::hello);
    } else {
      REQUIRE(session.has_value() == session_before.has_value());
      REQUIRE(!session || (session->id == session_before->id && session->last_seq == session_before->last_seq));
    }
  }

 private:
  /// So that a mutation of the body is not lost on a length or a seq that no longer fits.
  void mend_header(MutableBytes message) const {
    if (message.size() < sizeof(Header)) return;
    const auto& session = machine_.session();
    store(message, 0,
          Header{.op = load<Header>(message).op,
                 .seq = session ? session->last_seq + 1 : 1,
                 .session = session ? session->id : 1,
                 .body_bytes = static_cast<std::uint32_t>(message.size() - sizeof(Header))});
  }

  void forget(std::uint32_t slots) {
    for (std::uint32_t slot = 0; slot < geometry_.max_slots; ++slot) {
      if (((slots >> slot) & 1U) != 0) held_[slot] = {};
    }
  }

  void check_and_store(const Entry& entry, std::size_t batch_bytes) {
    REQUIRE(entry.slot < geometry_.max_slots && entry.wanted <= geometry_.num_spec);
    REQUIRE((std::size_t{entry.first_row} + entry.row_count) * geometry_.row_bytes() <= batch_bytes);
    REQUIRE(entry.first_pos >= 0 && entry.first_pos + entry.row_count == entry.anchor_pos);
    REQUIRE(entry.anchor_pos <= machine_.session()->max_model_len);
    REQUIRE(entry.wanted == 0 || (entry.anchor_token >= 0 && std::cmp_less(entry.anchor_token, geometry_.vocab_size)));
    REQUIRE(entry.range.begin >= 0 && entry.range.begin <= entry.first_pos && entry.range.end == entry.anchor_pos);
    REQUIRE(entry.range.size() <= geometry_.window);
    // A drafter keeps a ring of one window, so a position is there only until another takes its place.
    auto& ring = held_[entry.slot];
    for (auto position = entry.first_pos; position < entry.anchor_pos; ++position) {
      ring[position % geometry_.window] = position;
    }
    for (auto position = entry.range.begin; position < entry.range.end; ++position) {
      REQUIRE(ring.contains(position % geometry_.window) && ring[position % geometry_.window] == position);
    }
  }

  std::size_t draft(std::uint8_t options, Bytes message) {
    const Batch& batch = machine_.batch();
    for (const Entry& entry : batch.entries) check_and_store(entry, batch.rows.size());
    drafter_->step(batch);
    if ((options & kDrafterRaves) != 0) rave(batch.results, message);
    const auto finished = machine_.finish((options & kDrafterThrows) != 0, {}, reply_);
    forget(finished.reset_slots);
    REQUIRE(finished.reset_slots == 0 || (options & (kDrafterThrows | kDrafterRaves)) != 0);

    const Bytes body = Bytes(reply_).first(finished.reply_bytes).subspan(sizeof(Header));
    REQUIRE(parse_step_reply(body, machine_.step(), geometry_, parsed_).empty());
    return finished.reply_bytes;
  }

  /// Overwrites the start of each array with one of the message's last words.
  static void rave(const Results& results, Bytes message) {
    fuzz::Input words(reinterpret_cast<const std::uint8_t*>(message.last(20).data()), 20);
    const auto spoil = [&words]<typename T>(std::span<T> values) {
      if (const auto word = words.take<T>(); word != T{} && !values.empty()) values.front() = word;
    };
    spoil(results.ids);
    spoil(results.confidences);
    spoil(results.margins);
    spoil(results.support);
    spoil(results.q);
  }

  Geometry geometry_ = fuzz::tiny_geometry();
  std::unique_ptr<Drafter> drafter_ = make_hash_drafter({geometry_});
  worker::Counters counters_;
  worker::StateMachine machine_{drafter_->spec(), "fuzz", counters_};
  std::vector<std::byte> reply_{sizeof(Header) + step_reply_bytes(geometry_.max_slots, geometry_.num_spec, kSampled)};
  StepReply parsed_{geometry_};
  /// For each slot, the position in each place of its ring.
  std::array<std::map<std::int64_t, std::int64_t>, kMaxSlots> held_;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Rig rig;
  for (fuzz::Input input(data, size); !input.empty();) {
    const auto options = input.take<std::uint8_t>();
    const Bytes message = input.take_bytes(input.take<std::uint16_t>());
    rig.handle(options, {message.begin(), message.end()});
  }
  return 0;
}
