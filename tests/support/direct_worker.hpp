// The real dispatcher with no thread and no network, for the simulator and the fuzzer.
#pragma once

#include "dspark/transport.hpp"
#include "worker/dispatcher.hpp"

namespace dspark::test {

class DirectWorker final : private Transport {
 public:
  explicit DirectWorker(Drafter& drafter)
      : health_(drafter, {}),
        reply_(protocol::reply_limit_bytes(drafter.spec().geometry)),
        dispatcher_(drafter, *this, figures_, health_, "direct", {}) {}

  /// Gives the reply, which is valid until the next call.
  Bytes answer(Bytes message) {
    dispatcher_.handle({1, Scheme::custom, message, reply_}, {});
    while (dispatcher_.has_steps()) dispatcher_.take_turn();
    return Bytes(reply_).first(reply_bytes_);
  }

  [[nodiscard]] const worker::StateMachine& machine() const { return dispatcher_.machine(); }
  void inject(Faults faults) { dispatcher_.injector().replace(std::move(faults)); }

 private:
  [[nodiscard]] std::size_t arena_bytes(MessageLimits /*limits*/) const override { return 0; }
  void open(MessageLimits /*limits*/, const Arena& /*arena*/) override {}
  std::optional<Request> receive() override { return {}; }
  void send(std::size_t bytes) override { reply_bytes_ = bytes; }
  void close(ConnectionId /*connection*/) override { reply_bytes_ = 0; }
  void wake() override {}

  worker::Figures figures_;
  worker::DrafterHealth health_;
  std::vector<std::byte> reply_;
  std::size_t reply_bytes_ = 0;
  worker::Dispatcher dispatcher_;
};

}  // namespace dspark::test
