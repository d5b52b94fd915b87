#pragma once

#include "support/direct_worker.hpp"
#include "transport/client/link.hpp"

namespace dspark::test {

/// A link to a `DirectWorker`, over a network that takes no time.
class DirectLink final : public transport::Link {
 public:
  DirectLink(DirectWorker& worker, TimeSource clock)
      : Link(Scheme::custom, {16U << 20, 64U << 10}),
        worker_(&worker),
        clock_(std::move(clock)),
        wire_(worker.accept()) {}
  DirectLink(const DirectLink&) = delete;
  DirectLink& operator=(const DirectLink&) = delete;
  ~DirectLink() override { wire_->open = false; }

  bool begin(const transport::Call& call) override {
    is_step_ = call.op == static_cast<std::uint16_t>(protocol::Op::step);
    wire_->request.assign(call.prefix.begin(), call.prefix.end());
    for (const Bytes piece : call.pieces) wire_->request.insert(wire_->request.end(), piece.begin(), piece.end());
    if (wire_->open) worker_->deliver(*wire_);
    return true;
  }
  transport::Progress receive_some() override {
    if (!wire_->open) return fail("cut");
    // The worker's clock runs ahead of the engines' while its drafter works.
    const bool is_here = wire_->reply_bytes && (!is_step_ || wire_->replied_at <= clock_());
    return is_here ? transport::Progress::done : transport::Progress::pending;
  }
  bool wait_to_receive(const transport::Deadline& /*deadline*/) override { return false; }
  [[nodiscard]] Bytes reply() const override { return Bytes(wire_->reply).first(wire_->reply_bytes.value_or(0)); }
  [[nodiscard]] bool has_hung_up() const override { return !wire_->open; }
  void kill() override { wire_->open = false; }

 private:
  DirectWorker* worker_;
  TimeSource clock_;
  std::shared_ptr<Wire> wire_;
  bool is_step_ = false;
};

}  // namespace dspark::test
