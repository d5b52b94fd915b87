// The real dispatcher with no thread and no network, for the simulators, the fuzzer and a benchmark.
#pragma once

#include "dspark/transport.hpp"
#include "worker/dispatcher.hpp"

namespace dspark::test {

/// A connection to a `DirectWorker`.
struct Wire {
  ConnectionId id = 0;
  std::vector<std::byte> request = {};
  std::vector<std::byte> reply = {};
  /// Once the request has been answered, and when.
  std::optional<std::size_t> reply_bytes = {};
  Time replied_at = {};
  bool open = true;
};

class DirectWorker final : private Transport {
 public:
  explicit DirectWorker(
      Drafter& drafter, std::size_t max_engines = 1, TimeSource clock = [] { return Time{}; })
      : geometry_(drafter.spec().geometry),
        clock_(std::move(clock)),
        figures_(max_engines),
        health_(drafter, {}),
        sizes_(drafter.spec(), max_engines),
        memory_(sizes_.rows_bytes()),
        dispatcher_(drafter, *this, figures_, health_, "direct", {}, memory_, clock_) {}
  DirectWorker(const DirectWorker&) = delete;
  DirectWorker& operator=(const DirectWorker&) = delete;
  ~DirectWorker() override {
    for (const auto& wire : wires_) wire->open = false;
  }

  std::shared_ptr<Wire> accept() {
    return wires_.emplace_back(std::make_shared<Wire>(
        Wire{wires_.size() + 1, {}, std::vector<std::byte>(protocol::reply_limit_bytes(geometry_))}));
  }
  /// A STEP waits for `take_turn`. A client's connector waits on the real clock, so the rest is answered at once.
  void deliver(Wire& wire) {
    wire.reply_bytes.reset();
    const Request request{wire.id, Scheme::custom, wire.request, wire.reply};
    const auto header = protocol::parse_header(wire.request, wire.request.size());
    if (header && header->op == protocol::Op::step) return unread_.push_back(request);
    dispatcher_.publish();
    dispatcher_.handle(request);
  }
  [[nodiscard]] bool has_work() const { return !unread_.empty() || dispatcher_.has_work(); }
  /// One pass of the data thread's loop.
  void take_turn() {
    if (const auto request = dispatcher_.has_work() ? std::nullopt : poll()) dispatcher_.handle(*request);
    if (dispatcher_.has_work()) dispatcher_.take_turn();
    dispatcher_.publish();
  }

  /// A whole call, on one connection that stays open. The reply is valid until the next call.
  Bytes answer(Bytes message) {
    Wire& wire = wires_.empty() ? *accept() : *wires_.front();
    wire.request.assign(message.begin(), message.end());
    for (deliver(wire); !wire.reply_bytes;) take_turn();
    return Bytes(wire.reply).first(*wire.reply_bytes);
  }

  [[nodiscard]] const worker::StateMachine& machine() { return dispatcher_.sessions().first_machine(); }
  [[nodiscard]] const worker::Figures& figures() const { return figures_; }
  void inject(Faults faults) { dispatcher_.injector().replace(std::move(faults)); }
  void drain() { dispatcher_.sessions().drain(); }

 private:
  [[nodiscard]] std::size_t arena_bytes(MessageLimits /*limits*/) const override { return 0; }
  void open(MessageLimits /*limits*/, const Arena& /*arena*/) override {}
  std::optional<Request> receive() override { return poll(); }
  std::optional<Request> poll() override {
    if (unread_.empty()) return {};
    const Request request = unread_.front();
    unread_.erase(unread_.begin());
    return request;
  }
  void send(ConnectionId id, std::size_t bytes) override {
    wires_[id - 1]->reply_bytes = bytes;
    wires_[id - 1]->replied_at = clock_();
  }
  void close(ConnectionId id) override { wires_[id - 1]->open = false; }
  [[nodiscard]] bool is_open(ConnectionId id) const override { return wires_[id - 1]->open; }
  void set_holds_session(ConnectionId /*id*/, bool /*holds*/) override {}
  void wake() override {}
  void shut_down() override {}

  Geometry geometry_;
  TimeSource clock_;
  worker::Figures figures_;
  worker::DrafterHealth health_;
  worker::Sizes sizes_;
  std::vector<std::byte> memory_;
  std::vector<std::shared_ptr<Wire>> wires_;
  std::vector<Request> unread_;
  worker::Dispatcher dispatcher_;
};

}  // namespace dspark::test
