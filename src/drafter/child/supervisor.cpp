#include "drafter/child/supervisor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/setting_error.hpp"
#include "base/thread.hpp"
#include "protocol/projection.hpp"

namespace dspark::child {
namespace {

using namespace std::chrono_literals;

constexpr const char* kOutOfTurn = "it broke the child protocol: a line came out of turn";
constexpr int kMaxFailedRestarts = 3;
constexpr Duration kFirstBackoff = 250ms, kLongestBackoff = 30s;
/// For a child that has done nothing wrong to finish its call and clean up.
constexpr Duration kGrace = 2s;
/// For a child that is already dying, so that its own exit status is the one reported.
constexpr Duration kCrashGrace = 50ms;
/// A GPU's driver can take seconds to let go of a killed process.
constexpr int kStepTimeoutsToExit = 3;
constexpr Duration kSettled = 10s;
/// Well above the 250 ms between two calls of `keep_loaded`.
constexpr Duration kShortestIdleUnload = 1s;

/// A child that loads and then crashes, by itself or at its first call, is no better than one that does not load.
bool has_worked(const Instance& instance) {
  return instance.has_drafted || (instance.last_call_succeeded && Clock::now() - instance.began > kSettled);
}

/// The next report of this instance among what has been received.
std::optional<Report> next_report(Process& process, std::uint64_t number) {
  while (const auto line = process.next_line()) {
    try {
      if (Report report = parse_report(*line); report.generation == number) return report;
    } catch (const ConfigError& error) {
      throw std::runtime_error(fmt::format("its spec cannot be served: {}", error.what()));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(fmt::format("it broke the child protocol: {}", error.what()));
    }
  }
  return {};
}

}  // namespace

void check_idle_unload(Duration idle_unload) {
  if (idle_unload != Duration{} && idle_unload < kShortestIdleUnload) {
    throw SettingError({"idle_unload"}, "idle_unload is under a second; give at least 1, or 0 for never");
  }
}

Supervisor::Supervisor(ChildOptions options) : options_(std::move(options)) {
  // A child may ask to die with the thread that spawned it (PR_SET_PDEATHSIG), so even the first comes from ours.
  auto loaded = first_loaded_.get_future();
  thread_ = start_thread("dspark-child", [this] { run(); });
  loaded.get();
}

Supervisor::~Supervisor() {
  stopping_ = true;
  wake_.signal();
  if (!attach_called_)
    arena_given_.set_exception(std::make_exception_ptr(std::runtime_error("the worker is stopping")));
}

void Supervisor::attach(const Arena& arena) {
  auto attached = first_attached_.get_future();
  attach_called_ = true;
  arena_given_.set_value(arena);
  attached.get();
}

std::shared_ptr<Instance> Supervisor::latest() {
  const std::lock_guard lock(mutex_);
  return latest_;
}

std::string Supervisor::permanent_failure() {
  const std::lock_guard lock(mutex_);
  return permanent_failure_;
}

void Supervisor::give_up(std::string reason) {
  const std::lock_guard lock(mutex_);
  permanent_failure_ = std::move(reason);
}

PartialSpec Supervisor::with_first_sizes() const {
  const Geometry& first = first_offer_.spec.geometry;
  PartialSpec given = options_.given;
  given.window = first.window;
  given.max_slots = first.max_slots;
  given.max_rows = first.max_rows;
  return given;
}

void Supervisor::require_same_geometry(const Spec& spec) const {
  if (spec.geometry == first_offer_.spec.geometry) return;
  throw ConfigError("the new drafter has another geometry, which takes a restart of the worker");
}

void Supervisor::reload() {
  reload_asked_ = true;
  wake_.signal();
}

void Supervisor::keep_loaded() {
  if (options_.idle_unload == Duration{}) return;
  wanted_at_ = Clock::now();
  wake_.signal();
}

void Supervisor::run() {
  std::int64_t failed_restarts = 0;
  while (!stopping_) {
    const auto [instance, ending, reason, settings] = run_child();
    const std::uint64_t number = instance ? instance->number : spawned_;
    if (number == 1 && !instance) {
      return awaited_->set_exception(
          std::make_exception_ptr(SettingError(settings, "the drafter did not load: " + reason)));
    }
    if (stopping_ || !permanent_failure().empty()) return;

    const bool worked = instance && has_worked(*instance);
    failed_restarts = ending == Ending::fault && number > 1 && !worked ? failed_restarts + 1 : 0;
    if (worked && number > last_before_reload_) last_before_reload_ = 0;
    // A reload's model may simply be broken. A new worker would fail on it too, so this one waits for it to be mended.
    if (failed_restarts >= kMaxFailedRestarts && last_before_reload_ == 0) {
      return give_up(fmt::format("{} restarts in a row failed, the last because {}", failed_restarts, reason));
    }
    if (ending == Ending::fault) ++restart_count_;
    if (ending == Ending::fault) log::error("restarting the drafter: {}", reason);
    if (ending == Ending::reload) log::info("reloading the drafter");
    if (ending == Ending::idle) log::info("unloaded the drafter until the next HELLO");
    const Duration backoff =
        kFirstBackoff * std::min(failed_restarts * failed_restarts, kLongestBackoff / kFirstBackoff);
    pause_until(ending == Ending::idle ? kNever : Clock::now() + backoff, ending == Ending::idle);
  }
}

void Supervisor::take_reload_request() {
  if (reload_asked_.exchange(false)) last_before_reload_ = spawned_;
}

Supervisor::Run Supervisor::run_child() {
  take_reload_request();
  unloaded_ = false;
  Run result;
  std::unique_ptr<Process> process;
  try {
    ++spawned_;
    process = std::make_unique<Process>(options_.command);
    result.instance = start(*process, spawned_);
    Ending ending = watch(*process, *result.instance);
    for (; ending == Ending::reload && options_.reload_beside; ending = watch(*process, *result.instance)) {
      replace_while_serving(process, result.instance);
      if (!process) throw std::runtime_error("it failed while its successor was loading");
    }
    result.ending = ending;
  } catch (const SettingError& error) {
    return {.reason = error.what(), .settings = error.settings()};
  } catch (const ConfigError& error) {
    return {.reason = error.what()};
  } catch (const std::exception& error) {
    result.reason = error.what();
  }
  if (!process) return result;

  unloaded_ = result.ending == Ending::idle;
  // One that has not served holds up no step, so it has time to end with a status that tells why.
  const bool is_urgent = result.ending == Ending::fault && result.instance != nullptr;
  const std::string how = end_child(*process, result.instance.get(), is_urgent ? kCrashGrace : kGrace);
  result.reason += fmt::format(" (`{}` ended with {})", fmt::join(options_.command, " "), how);
  return result;
}

std::string Supervisor::end_child(Process& process, Instance* instance, Duration grace) {
  if (instance != nullptr) instance->end("it is restarting");
  process.kill(grace, instance != nullptr ? instance->given_up.fd() : -1);
  TimeLimit limit(kStepTimeoutsToExit * options_.step_timeout + 1s, Clock::now());
  do {
    if (std::optional<std::string> how = process.reap(limit.next_look())) {
      if (instance != nullptr) instance->exited.signal();
      return std::move(*how);
    }
  } while (!stopping_ && !limit.has_passed(Clock::now()));
  // It still holds the device, so another child would fare no better.
  if (!stopping_) {
    give_up(
        fmt::format("process {} was killed and has not exited; it may be stuck in the GPU's driver", process.pid()));
  }
  return "no exit status";
}

void Supervisor::replace_while_serving(std::unique_ptr<Process>& process, std::shared_ptr<Instance>& instance) {
  take_reload_request();
  log::info("loading a new drafter beside the one that serves");
  outgoing_ = {process.get(), instance.get()};
  try {
    auto successor = std::make_unique<Process>(options_.command);
    std::shared_ptr<Instance> started = start(*successor, ++spawned_);
    if (outgoing_.process != nullptr) end_child(*process, instance.get(), kGrace);
    process = std::move(successor);
    instance = std::move(started);
  } catch (const std::exception& error) {
    if (!stopping_) log::error("the new drafter did not load, so the old one stays: {}", error.what());
    if (outgoing_.process == nullptr) process.reset();
  }
  outgoing_ = {};
}

void Supervisor::tend_outgoing() {
  if (outgoing_.process == nullptr) return;
  try {
    outgoing_.process->receive();
    log_errors(*outgoing_.process, outgoing_.instance->number);
    if (const char* reason = outgoing_.instance->end_reason) throw std::runtime_error(reason);
  } catch (const std::runtime_error& error) {
    const std::string how = end_child(*outgoing_.process, outgoing_.instance, kCrashGrace);
    log::error("the old drafter has failed while the new one loads: {} (it ended with {})", error.what(), how);
    outgoing_ = {};
  }
}

std::shared_ptr<Instance> Supervisor::start(Process& process, std::uint64_t number) {
  TimeLimit limit(options_.load_timeout, Clock::now());
  process.send(load_line(number, number == 1 ? options_.given : with_first_sizes(), whole_ms(options_.spin)));
  const Report ready = await_report(process, number, Report::Event::ready, limit);
  const protocol::Offer& declared = ready.offer;
  Spec spec = protocol::reconcile(options_.given, declared.spec);
  if (number == 1) {
    first_offer_ = {spec, declared.accepts_smaller_window};
    std::exchange(awaited_, &first_attached_)->set_value();
  }
  require_same_geometry(spec);

  auto instance = std::make_shared<Instance>(number, std::move(spec), ready.reads_step_ids);
  const Mailbox::Files& files = instance->mailbox.files();
  std::vector<int> fds = {arena_.get().fd, files.memory.get(), files.call_event.get(), files.answer_event.get()};
  const std::size_t projection_bytes = protocol::packed_projection_bytes(instance->spec.geometry);
  const bool projects = declared.offers_projection && projection_bytes <= protocol::kMaxProjectionBytes;
  const Fd projection = projects ? make_memory_file("dspark-projection", projection_bytes) : Fd{};
  if (projects) fds.push_back(projection.get());
  process.send(attach_line(number), fds);
  await_report(process, number, Report::Event::attached, limit);
  if (projects) {
    instance->projection.resize(projection_bytes);
    copy_bytes(Mapping::of_file(projection.get(), projection_bytes).bytes(), instance->projection);
  }
  log::info("the drafter is ready: generation {}, process {}", number, process.pid());
  {
    const std::lock_guard lock(mutex_);
    latest_ = instance;
  }
  latest_number_ = number;
  wanted_at_ = Clock::now();
  if (number == 1) first_attached_.set_value();
  return instance;
}

Report Supervisor::await_report(Process& process, std::uint64_t number, Report::Event event, TimeLimit& limit) {
  for (;;) {
    if (auto report = next_report(process, number)) {
      if (report->event == Report::Event::error) throw ConfigError(report->message);
      if (report->event == Report::Event::progress && !stopping_) {
        limit = {options_.load_timeout, Clock::now()};
        continue;
      }
      if (report->event != event) throw std::runtime_error(kOutOfTurn);
      return std::move(*report);
    }
    std::vector<pollfd> fds;
    const auto watch_fd = [&](int fd) { fds.push_back({fd, POLLIN, 0}); };
    for (const int fd : {wake_.fd(), process.control_fd(), process.exit_fd()}) watch_fd(fd);
    if (const auto [old, instance] = outgoing_; old != nullptr) {
      for (const int fd : {old->control_fd(), old->exit_fd(), instance->given_up.fd()}) watch_fd(fd);
    }
    poll_until(fds, limit.next_look());
    wake_.clear();
    tend_outgoing();
    if (stopping_) throw std::runtime_error("the worker is stopping");
    if (limit.has_passed(Clock::now())) throw SettingError({"load_timeout_s"}, "it took longer than the load timeout");
    process.receive();
  }
}

Supervisor::Ending Supervisor::watch(Process& process, Instance& instance) {
  log_errors(process, instance.number);
  for (;;) {
    wake_.clear();
    // Read before the lines, so that the error that explains an ending is logged first.
    const char* const end_reason = instance.end_reason;
    process.receive();
    log_errors(process, instance.number);
    if (end_reason != nullptr) throw std::runtime_error(end_reason);
    if (stopping_) return Ending::stop;
    if (reload_asked_) return Ending::reload;
    const Time unload_at = options_.idle_unload == Duration{} ? kNever : wanted_at_.load() + options_.idle_unload;
    if (Clock::now() >= unload_at) return Ending::idle;
    std::array<pollfd, 4> fds = {{{wake_.fd(), POLLIN, 0},
                                  {instance.given_up.fd(), POLLIN, 0},
                                  {process.control_fd(), POLLIN, 0},
                                  {process.exit_fd(), POLLIN, 0}}};
    poll_until(fds, unload_at);
  }
}

void Supervisor::log_errors(Process& process, std::uint64_t number) {
  while (const auto report = next_report(process, number)) {
    if (report->event != Report::Event::error) throw std::runtime_error(kOutOfTurn);
    if (report->kind != Report::Kind::request) throw std::runtime_error("it cannot go on: " + report->message);
    log_error_("the drafter failed: {}", report->message);
  }
}

void Supervisor::pause_until(Time resume_at, bool until_wanted) {
  const auto wanted = [&] {
    return until_wanted ? Clock::now() < wanted_at_.load() + options_.idle_unload : reload_asked_.load();
  };
  while (!stopping_ && !wanted() && wake_.wait_until(resume_at)) wake_.clear();
}

}  // namespace dspark::child
