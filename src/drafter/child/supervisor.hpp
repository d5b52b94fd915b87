#pragma once

#include <future>
#include <mutex>
#include <thread>

#include "base/log.hpp"
#include "base/time_limit.hpp"
#include "drafter/child/lines.hpp"
#include "drafter/child/mailbox.hpp"
#include "drafter/child/process.hpp"

namespace dspark::child {

struct ChildOptions {
  std::vector<std::string> command;
  PartialSpec given;
  Duration load_timeout = std::chrono::minutes{10};
  Duration step_timeout = std::chrono::seconds{10};
  /// How long either side polls the mailbox before it sleeps.
  Duration spin{};
  /// Zero for never.
  Duration idle_unload{};
  /// A reload starts the new child while the old one serves, and keeps the old one if that fails.
  bool reload_beside = false;
};

/// Throws ConfigError if a supervisor cannot keep to it.
void check_idle_unload(Duration idle_unload);

/// One child that is ready for calls. Whoever ends it, the data thread's copy keeps the memory mapped.
struct Instance {
  Instance(std::uint64_t count, Spec its_spec, bool it_reads_step_ids)
      : number(count),
        spec(std::move(its_spec)),
        reads_step_ids(it_reads_step_ids),
        mailbox(Mailbox::make_files(spec.geometry), spec.geometry) {}

  /// Rules out further calls. `reason` is a literal, and the first one stays.
  void end(const char* reason) {
    const char* none = nullptr;
    end_reason.compare_exchange_strong(none, reason);
  }

  const std::uint64_t number;
  const Spec spec;
  const bool reads_step_ids;
  const Mailbox mailbox;
  /// Packed, if the child offers one. It is a copy, which the child cannot change.
  std::vector<std::byte> projection;
  const Time began = Clock::now();
  std::atomic<const char*> end_reason{nullptr};
  /// From the data thread, which has ended the instance and waits for `exited`.
  Event given_up;
  /// From the supervisor: the process is gone, so the rows that it was given may be overwritten.
  Event exited;
  /// False also while a call is in progress.
  std::atomic<bool> last_call_succeeded{true};
  std::atomic<bool> has_drafted{false};
};

/// Keeps a child running, from a thread of its own. A crash, a hang, a reload and an idle unload all take one path:
/// end the instance, wait until the process has exited, and start the next when it is due.
class Supervisor {
 public:
  /// Waits for the first child's spec. Throws ConfigError.
  explicit Supervisor(ChildOptions options);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  [[nodiscard]] const ChildOptions& options() const { return options_; }
  [[nodiscard]] const protocol::Offer& first_offer() const { return first_offer_; }
  /// Waits until the first child has mapped the arena and warmed up. Throws ConfigError.
  void attach(const Arena& arena);

  // Any thread may call the rest.
  [[nodiscard]] std::uint64_t latest_number() const { return latest_number_; }
  [[nodiscard]] std::shared_ptr<Instance> latest();
  /// False while a child is loading or has failed. An unloaded one counts as ready, since a HELLO brings it back.
  [[nodiscard]] bool is_ready() { return unloaded_ || latest()->end_reason == nullptr; }
  /// Why it has stopped restarting the child, as after three failed restarts in a row. Else empty.
  [[nodiscard]] std::string permanent_failure();
  [[nodiscard]] std::uint64_t restart_count() const { return restart_count_; }
  /// Throws ConfigError if a child with this spec could not take the first one's place.
  void require_same_geometry(const Spec& spec) const;
  void reload();
  /// Says that an engine is there or wants to be. It puts off the idle unload, or undoes it.
  void keep_loaded();

 private:
  /// What later children are given. They may find other memory free than the first, and must still have its sizes.
  [[nodiscard]] PartialSpec with_first_sizes() const;
  enum class Ending { fault, reload, idle, stop };

  struct Run {
    /// Null if the child never became ready.
    std::shared_ptr<Instance> instance;
    Ending ending = Ending::fault;
    /// Why the child failed, if it did.
    std::string reason;
    /// The settings that could cure it.
    std::vector<std::string> settings;
  };

  void run();
  void give_up(std::string reason);
  void take_reload_request();
  /// From spawning one child until it has exited.
  Run run_child();
  /// If the new child fails, both arguments stay. If the old one has failed too, `process` becomes null.
  void replace_while_serving(std::unique_ptr<Process>& process, std::shared_ptr<Instance>& instance);
  /// Gives how the process ended.
  std::string end_child(Process& process, Instance* instance, Duration grace);
  /// Ends the outgoing child if it has failed.
  void tend_outgoing();
  std::shared_ptr<Instance> start(Process& process, std::uint64_t number);
  Report await_report(Process& process, std::uint64_t number, Report::Event event, TimeLimit& limit);
  Ending watch(Process& process, Instance& instance);
  void log_errors(Process& process, std::uint64_t number);
  void pause_until(Time resume_at, bool until_wanted);

  /// The child that serves while its successor loads.
  struct Outgoing {
    Process* process = nullptr;
    Instance* instance = nullptr;
  };

  ChildOptions options_;
  /// How many children have been spawned, which is the last one's generation.
  std::uint64_t spawned_ = 0;
  /// The generation that the last reload was to replace, until a later one has worked. Else 0.
  std::uint64_t last_before_reload_ = 0;
  Outgoing outgoing_;
  protocol::Offer first_offer_;
  std::promise<void> first_loaded_;
  std::promise<void> first_attached_;
  std::promise<Arena> arena_given_;
  std::shared_future<Arena> arena_ = arena_given_.get_future();
  bool attach_called_ = false;
  /// `first_loaded_` and then `first_attached_`: the one that the owner is waiting on.
  std::promise<void>* awaited_ = &first_loaded_;

  /// Guards `latest_` and `permanent_failure_`.
  std::mutex mutex_;
  std::shared_ptr<Instance> latest_;
  std::string permanent_failure_;
  std::atomic<std::uint64_t> latest_number_{0};
  std::atomic<std::uint64_t> restart_count_{0};
  std::atomic<Time> wanted_at_{};
  std::atomic<bool> reload_asked_{false};
  std::atomic<bool> unloaded_{false};
  std::atomic<bool> stopping_{false};
  Event wake_;
  log::Limited log_error_{log::Level::error};
  std::jthread thread_;
};

}  // namespace dspark::child
