#include "client/simulated_world.hpp"

#include "support/restarting_drafter.hpp"

namespace dspark::test {

using namespace std::chrono_literals;
using transport::Progress;

namespace {

void strip_deadlines(MutableBytes message) {
  constexpr std::size_t kExtensionsAt = sizeof(protocol::Header) + offsetof(protocol::Hello, extensions);
  if (load<protocol::Header>(message).op != protocol::Op::hello) return;
  store(message, kExtensionsAt, load<std::uint32_t>(message, kExtensionsAt) & ~protocol::kDeadlines);
}

}  // namespace

/// Like RDMA it may take a call at once, and like TCP it may read the rows only when the background thread gets round
/// to it.
class SimulatedWorld::Link final : public transport::Link {
 public:
  Link(SimulatedWorld& world, MessageLimits limits)
      : transport::Link(Scheme::custom, limits), world_(&world), sends_itself_(world.dice_.one_in(2)) {
    connection_->worker_life = world.worker_life_;
    connection_->connections_life = world.connections_life_;
  }

  bool begin(const transport::Call& call) override {
    connection_->reply_at = kNever;
    message_.assign(call.prefix.begin(), call.prefix.end());
    pieces_ = call.pieces;
    if (sends_itself_) send_some(0);
    return sends_itself_;
  }

  Progress send_some(std::size_t /*max_bytes*/) override {
    for (const Bytes piece : pieces_) message_.insert(message_.end(), piece.begin(), piece.end());
    world_->carry({connection_, std::move(message_)});
    return Progress::done;
  }

  Progress receive_some() override {
    if (world_->now_ >= connection_->reply_at) return Progress::done;
    return has_hung_up() ? fail("cut") : Progress::pending;
  }

  bool wait_to_receive(const transport::Deadline& /*deadline*/) override { return false; }
  [[nodiscard]] Bytes reply() const override { return connection_->reply; }
  [[nodiscard]] bool has_hung_up() const override {
    return world_->now_ >= connection_->cut_at || connection_->connections_life != world_->connections_life_;
  }
  /// A request that has left may still arrive.
  void kill() override { connection_->cut_at = world_->now_; }

 private:
  SimulatedWorld* world_;
  bool sends_itself_;
  std::shared_ptr<Connection> connection_ = std::make_shared<Connection>();
  Message message_;
  std::span<const Bytes> pieces_;
};

class SimulatedWorld::UnreliableDrafter final : public RestartingDrafter {
 public:
  explicit UnreliableDrafter(SimulatedWorld& world) : world_(&world), inner_(make_hash_drafter(world.spec_)) {}

  [[nodiscard]] Spec spec() const override { return inner_->spec(); }
  [[nodiscard]] std::uint64_t incarnation() override {
    return world_->now_ < world_->drafter_back_at_ ? 0 : world_->drafter_incarnation_;
  }
  void begin_session(std::uint32_t max_model_len, Mode mode) override { inner_->begin_session(max_model_len, mode); }
  void reset(std::uint32_t slot) override { inner_->reset(slot); }
  void step(const Batch& batch) override {
    if (world_->mishap("drafter fails", 300)) throw std::runtime_error("a simulated failure");
    inner_->step(batch);
    const Conditions& conditions = world_->conditions_;
    const bool drafts = std::ranges::any_of(batch.entries, [](const Entry& entry) { return entry.wanted > 0; });
    world_->worker_busy_until_ = world_->worker_time() + conditions.per_step +
                                 (drafts ? conditions.per_drafting_step : Duration{}) +
                                 conditions.per_row * (batch.rows.size() / batch.format.row_bytes());
    for (std::size_t i = 0; i < batch.entries.size(); ++i) {
      if (conditions.cannot_draft && batch.entries[i].wanted > 0) batch.results.failed[i] = 1;
    }
    if (world_->mishap("entry fails", 200)) batch.results.failed.back() = 1;
  }

 private:
  SimulatedWorld* world_;
  std::unique_ptr<Drafter> inner_;
};

SimulatedWorld::SimulatedWorld(const ClientOptions& options, std::uint64_t seed, Census& census)
    : SimulatedBackground(options, seed),
      spec_(options.spec),
      mode_(options.mode),
      dice_(seed),
      census_(&census),
      drafter_(std::make_unique<UnreliableDrafter>(*this)) {
  set_log_level("off");
  worker_ = std::make_unique<DirectWorker>(*drafter_, 1, [this] { return worker_time(); });
}

bool SimulatedWorld::mishap(std::string_view name, std::int64_t one_in) {
  if (calm_ || !dice_.one_in(one_in)) return false;
  ++(*census_)[name];
  return true;
}

Duration SimulatedWorld::transit_time(std::string_view name_if_late) {
  return mishap(name_if_late, 150) ? dice_.between(30, 700) * 1ms : dice_.between(1, 2000) * 1us;
}

void SimulatedWorld::restart_worker() {
  worker_ = std::make_unique<DirectWorker>(*drafter_, 1, [this] { return worker_time(); });
  ++worker_life_;
  worker_busy_until_ = {};
}

void SimulatedWorld::reboot_silently() { restart_worker(); }

void SimulatedWorld::advance(Duration span) {
  now_ += span;
  if (mishap("worker restarts", 2000)) {
    restart_worker();
    cut_connections();
    worker_back_at_ = now_ + dice_.between(0, 1000) * 1ms;
  }
  if (mishap("drafter restarts", 1000)) {
    ++drafter_incarnation_;
    drafter_back_at_ = now_ + dice_.between(0, 100) * 1ms;
  }
  if (mishap("another client takes the session", 3000)) {
    Message hello = protocol::make_hello(spec_, mode_, "another");
    const protocol::Header header{.op = protocol::Op::hello,
                                  .session = static_cast<std::uint32_t>(dice_.bits()),
                                  .body_bytes = static_cast<std::uint32_t>(hello.size())};
    hello.insert(hello.begin(), bytes_of(header).begin(), bytes_of(header).end());
    answer(hello);
  }

  store_backlog();
  if (to_send_ != nullptr && now_ >= send_at_) std::exchange(to_send_, nullptr)->send_some(SIZE_MAX);
  while (!in_transit_.empty() && in_transit_.begin()->first <= now_) {
    deliver(in_transit_.extract(in_transit_.begin()).mapped());
  }
  connect_if_due(worker_busy_until_);
}

/// The worker goes on from where it was, since it has had the time between.
void SimulatedWorld::store_backlog() {
  for (is_catching_up_ = true; worker_->has_work() && worker_busy_until_ < now_;) worker_->take_turn();
  is_catching_up_ = false;
}

void SimulatedWorld::reconnect(client::Session session, std::string_view why) {
  if (session.id == 0) ++(*census_)["stale generation"];
  SimulatedBackground::reconnect(std::move(session), why);
}

void SimulatedWorld::send(transport::Link& link, Time /*deadline*/) {
  to_send_ = &link;
  send_at_ = now_ + transit_time("send is late");
}

transport::Dialed SimulatedWorld::dial(const std::string& /*endpoint*/, MessageLimits limits, Duration /*timeout*/) {
  if (now_ < worker_back_at_) throw std::runtime_error("refused");
  ++(*census_)["connections"];
  return {std::make_unique<Link>(*this, limits), "simulated"};
}

void SimulatedWorld::carry(Request request) {
  flipped_a_bit_ = false;
  if (mishap("request is lost", 300)) return;
  if (request.connection->worker_life != worker_life_ || mishap("request is cut", 300)) {
    request.connection->cut_at = now_;
  } else if (load<protocol::Header>(request.message).op != protocol::Op::step) {
    if (conditions_.knows_no_deadlines) strip_deadlines(request.message);
    // The connector waits on the real clock, so its answer comes now or never.
    request.connection->reply = answer(request.message);
    if (!mishap("reply to HELLO is lost", 20)) request.connection->reply_at = now_;
    if (conditions_.flaps && load<protocol::Header>(request.message).op == protocol::Op::hello)
      request.connection->cut_at = now_;
  } else {
    const auto rows = load<protocol::StepHead>(request.message, sizeof(protocol::Header)).row_count;
    in_transit_.emplace(now_ + transit_time("request is late") + rows * conditions_.link_per_row, std::move(request));
  }
}

void SimulatedWorld::deliver(const Request& request) {
  Connection& connection = *request.connection;
  if (connection.worker_life != worker_life_ || conditions_.flaps) return;
  connection.reply = answer(request.message);
  if (now_ >= connection.cut_at || mishap("reply is lost", 300)) return;
  if (mishap("reply is cut", 300)) {
    connection.cut_at = now_;
    return;
  }
  connection.reply_at = std::max(now_, worker_busy_until_) + transit_time("reply is late");
  if (mishap("reply is corrupted", 100)) {
    damage(connection.reply);
  } else {
    earlier_reply_ = connection.reply;
  }
}

SimulatedWorld::Message SimulatedWorld::answer(Bytes message) {
  if (mishap("request is refused", 500)) worker_->inject({.step = {Times::once, FrameStatus::capacity}});
  worker_busy_until_ = worker_time();
  const Bytes reply = worker_->answer(message);
  return {reply.begin(), reply.end()};
}

/// Only a sampled reply has a checksum. A greedy one's drafts rest on the transport's, so they are made impossible and
/// not merely wrong. The frame's status is spared, since a fatal one would rightly end the run.
void SimulatedWorld::damage(Message& reply) {
  constexpr std::size_t kTableAt = sizeof(protocol::Header) + sizeof(protocol::StepReplyHead);
  const auto pick = [this](std::size_t begin, std::size_t end) {
    return static_cast<std::size_t>(dice_.between(std::int64_t(begin), std::int64_t(end) - 1));
  };
  const std::int64_t way = dice_.between(0, 5);
  if (way == 0) {
    reply = earlier_reply_;
  } else if (way == 1 || reply.size() < kTableAt) {
    reply.resize(pick(0, reply.size()));
  } else {
    const std::size_t entries = load<protocol::StepReplyHead>(reply, sizeof(protocol::Header)).entry_count;
    const std::size_t drafts_at = kTableAt + entries * sizeof(protocol::EntryReply);
    if (way == 2) return store(reply, drafts_at + 4 * pick(0, 2 * entries * spec_.geometry.num_spec), -1);
    const std::size_t at = way == 3 ? pick(0, offsetof(protocol::Header, status))
                                    : pick(sizeof(protocol::Header), mode_ == Mode::sampled ? reply.size() : drafts_at);
    reply[at] ^= std::byte{1} << pick(0, 8);
    flipped_a_bit_ = mode_ == Mode::greedy;
  }
}

}  // namespace dspark::test
