// Whatever a client sends, the dispatcher answers it in a way that the client's own checks accept, and tells the
// drafter only of rows that the drafter was given.
//
// The input is a run of messages, each behind a byte of options and a u16 length.
#include <map>

#include "fuzz.hpp"
#include "support/direct_worker.hpp"
#include "support/restarting_drafter.hpp"

using namespace dspark;
using namespace dspark::protocol;

namespace {

enum Option : std::uint8_t { kMendHeader = 1, kRestarting = 2, kDrafterThrows = 4, kDrafterSpoils = 8, kRestart = 16 };

/// The hash drafter, which checks what it is given and misbehaves as the options say.
class CheckingDrafter final : public test::RestartingDrafter {
 public:
  void expect(std::uint8_t options, Bytes message) {
    options_ = options;
    message_ = message;
    if ((options & kRestart) == 0) return;
    ++incarnation_;
    held_.clear();
  }

  [[nodiscard]] Spec spec() const override { return inner_->spec(); }
  [[nodiscard]] std::uint64_t incarnation() override { return (options_ & kRestarting) != 0 ? 0 : incarnation_; }
  [[nodiscard]] bool accepts_smaller_window() const override { return true; }
  void begin_session(std::uint32_t max_model_len, Mode mode) override {
    max_model_len_ = max_model_len;
    inner_->begin_session(max_model_len, mode);
  }
  void reset(std::uint32_t slot) override {
    REQUIRE(slot < geometry_.max_slots);
    held_.erase(slot);
  }
  void step(const Batch& batch) override {
    for (const Entry& entry : batch.entries) check_and_store(entry, batch.rows.size());
    inner_->step(batch);
    if ((options_ & kDrafterSpoils) != 0) spoil_results(batch.results, message_);
    if ((options_ & kDrafterThrows) != 0) throw std::runtime_error("it was told to");
  }

 private:
  void check_and_store(const Entry& entry, std::size_t batch_bytes) {
    REQUIRE(entry.slot < geometry_.max_slots && entry.wanted <= geometry_.num_spec);
    REQUIRE((std::size_t{entry.first_row} + entry.row_count) * geometry_.row_bytes() <= batch_bytes);
    REQUIRE(entry.first_pos >= 0 && entry.first_pos + entry.row_count == entry.anchor_pos);
    REQUIRE(entry.anchor_pos <= max_model_len_);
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

  /// Overwrites the start of each array with one of the message's last words.
  static void spoil_results(const Results& results, Bytes message) {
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
  std::unique_ptr<Drafter> inner_ = make_hash_drafter({geometry_});
  std::uint8_t options_ = 0;
  Bytes message_;
  std::uint64_t incarnation_ = 1;
  std::uint32_t max_model_len_ = 0;
  /// For each slot, the position in each place of its ring.
  std::map<std::uint32_t, std::map<std::int64_t, std::int64_t>> held_;
};

class Rig {
 public:
  void handle(std::uint8_t options, std::vector<std::byte> message) {
    if ((options & kMendHeader) != 0) mend_header(message);
    drafter_.expect(options, message);
    const auto session_before = worker_.machine().session();
    const auto reply = parse_message(worker_.answer(message));
    const Header request = parse_header(message, message.size()).value_or(Header{});
    REQUIRE(reply && reply->header.op == request.op && reply->header.seq == request.seq &&
            reply->header.session == request.session);
    check_body(options, *reply);

    const auto& session = worker_.machine().session();
    const bool same = session && session_before && session->id == session_before->id;
    if (same ? session->last_seq != session_before->last_seq : session.has_value()) {
      REQUIRE(session->id != 0 && session->id == request.session && session->last_seq == request.seq);
      REQUIRE(same ? request.seq > session_before->last_seq : request.op == Op::hello);
    } else if (request.op == Op::goodbye && reply->header.status == FrameStatus::ok) {
      REQUIRE(!session && session_before && session_before->id == request.session);
    } else {
      REQUIRE(session.has_value() == session_before.has_value());
      REQUIRE(reply->header.status != FrameStatus::ok || request.op == Op::ping || request.op == Op::spec);
    }
  }

 private:
  /// So that a mutation of the body is not lost on a length or a seq that no longer fits.
  void mend_header(MutableBytes message) {
    if (message.size() < sizeof(Header)) return;
    const auto& session = worker_.machine().session();
    store(message, 0,
          Header{.op = load<Header>(message).op,
                 .seq = session ? session->last_seq + 1 : 1,
                 .session = session ? session->id : 1,
                 .body_bytes = static_cast<std::uint32_t>(message.size() - sizeof(Header))});
  }

  void check_body(std::uint8_t options, const Message& reply) {
    const bool ok = reply.header.status == FrameStatus::ok;
    if (ok && reply.header.op == Op::step) {
      const StepRequest& step = worker_.machine().step();
      REQUIRE(parse_step_reply(reply.body, step, worker_.machine().geometry(), parsed_).empty());
      for (std::size_t i = 0; i < step.size(); ++i) {
        REQUIRE(parsed_.entries[i].status != EntryStatus::internal ||
                (options & (kDrafterThrows | kDrafterSpoils)) != 0);
      }
    } else if (reply.header.op == Op::hello && reply.header.status <= FrameStatus::config_mismatch) {
      const auto& session = worker_.machine().session();
      REQUIRE(reply.body.size() ==
              sizeof(HelloReply) + (ok && session && session->extensions != 0 ? sizeof(ExtensionsReply) : 0));
    } else {
      REQUIRE(reply.body.empty() != (ok && (reply.header.op == Op::stats || reply.header.op == Op::spec)));
    }
  }

  Geometry geometry_ = fuzz::tiny_geometry();
  CheckingDrafter drafter_;
  test::DirectWorker worker_{drafter_};
  StepReply parsed_{geometry_};
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  set_log_level("off");
  Rig rig;
  for (fuzz::Input input(data, size); !input.empty();) {
    const auto options = input.take<std::uint8_t>();
    const Bytes message = input.take_bytes(input.take<std::uint16_t>());
    rig.handle(options, {message.begin(), message.end()});
  }
  return 0;
}
