#pragma once

#include <thread>

#include "worker/dispatcher.hpp"

namespace dspark::worker {

/// Both throw ConfigError if a worker would refuse them.
void check_spec(const Spec& spec, std::size_t max_engines);
void check_options(const std::string& name, std::optional<unsigned> cpu);

/// Makes the arena, prepares the drafter, opens the transport, and runs the data thread while it lives.
class Worker {
 public:
  /// Throws ConfigError.
  Worker(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health, const std::string& name,
         std::optional<unsigned> cpu, Faults faults);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  /// Any thread may call these.
  Dispatcher& dispatcher() { return *dispatcher_; }
  /// Has the data thread fetch the drafter's figures.
  void refresh_drafter_stats();
  /// With the drafter's figures as they were last fetched. It refreshes them for the next call.
  [[nodiscard]] std::string stats();

 private:
  void run(const std::stop_token& stop);
  void serve(const std::stop_token& stop);

  Transport* transport_;
  DrafterHealth* health_;
  /// The data thread has the drafter's first figures.
  std::atomic<bool> started_{false};
  log::Limited log_{log::Level::error};
  Arena arena_;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::jthread thread_;
};

}  // namespace dspark::worker
