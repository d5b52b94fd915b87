#pragma once

#include <mutex>
#include <nlohmann/json.hpp>
#include <string>

#include "base/clock.hpp"
#include "worker/figures.hpp"

namespace dspark::worker {

/// Empty unless the text is a JSON object of at most 16 KiB.
nlohmann::json drafter_figures(std::string_view drafter_json);

/// Renders STATS, and keeps a copy of the drafter's figures, which only the data thread may ask the drafter for.
class Stats {
 public:
  Stats(const Figures& figures, std::string name) : figures_(&figures), name_(std::move(name)) {}

  // For the data thread.
  /// True once after each `want_drafter_json`.
  bool take_want() { return wanted_.load(std::memory_order_relaxed) && wanted_.exchange(false); }
  void set_drafter_json(std::string text);
  /// Writes the body of the reply to a session's STATS, and gives its length.
  std::size_t write_reply(std::uint32_t session, MutableBytes body) const;

  // For any thread.
  void want_drafter_json() { wanted_ = true; }
  [[nodiscard]] std::string drafter_json();
  /// Whoever knows a session's id can draft from its rows, so this has none.
  [[nodiscard]] std::string render() { return render(drafter_json(), nullptr); }

 private:
  /// The drafter's keys never replace the worker's.
  [[nodiscard]] std::string render(std::string_view drafter_json, const nlohmann::json& session) const;

  const Figures* figures_;
  std::string name_;
  Time started_ = Clock::now();
  std::atomic<bool> wanted_{true};
  std::mutex mutex_;
  std::string drafter_json_;
};

}  // namespace dspark::worker
