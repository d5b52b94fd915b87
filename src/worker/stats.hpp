#pragma once

#include <mutex>
#include <nlohmann/json.hpp>
#include <string>

#include "base/clock.hpp"
#include "dspark/spec.hpp"
#include "worker/figures.hpp"

namespace dspark::worker {

/// Empty unless the text is a JSON object of at most 16 KiB.
nlohmann::json drafter_figures(std::string_view drafter_json);

/// What can change when the drafter restarts, and only the data thread may ask for.
struct DrafterReport {
  Identity identity{};
  /// Its own figures.
  std::string json;

  bool operator==(const DrafterReport&) const = default;
};

/// Renders STATS, and keeps a copy of the drafter's report for other threads.
class Stats {
 public:
  Stats(const Figures& figures, std::string name) : figures_(&figures), name_(std::move(name)) {}

  // For the data thread.
  /// True once after each `want_drafter_json`.
  bool take_want() { return wanted_.load(std::memory_order_relaxed) && wanted_.exchange(false); }
  void set_drafter_report(DrafterReport report);
  /// Writes the body of the reply to a session's STATS, and gives its length.
  std::size_t write_reply(std::uint32_t session, MutableBytes body) const;

  // For any thread.
  void want_drafter_json() { wanted_ = true; }
  [[nodiscard]] DrafterReport drafter_report();
  /// Whoever knows a session's id can draft from its rows, so this has none.
  [[nodiscard]] std::string render() { return render(drafter_report().json, nullptr); }

 private:
  /// The drafter's keys never replace the worker's.
  [[nodiscard]] std::string render(std::string_view drafter_json, const nlohmann::json& session) const;

  const Figures* figures_;
  std::string name_;
  Time started_ = Clock::now();
  std::atomic<bool> wanted_{true};
  std::mutex mutex_;
  DrafterReport drafter_report_;
};

}  // namespace dspark::worker
