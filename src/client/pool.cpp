#include "client/pool.hpp"

#include <algorithm>

namespace dspark::client {

void Pool::update(const std::vector<std::string>& endpoints) {
  std::erase_if(workers_, [&](const auto& known) { return std::ranges::count(endpoints, known.first) == 0; });
  for (const std::string& endpoint : endpoints) workers_.try_emplace(endpoint);
}

std::vector<std::string> Pool::order(Time now, std::mt19937_64& random) const {
  std::vector<std::string> due;
  for (const auto& [endpoint, worker] : workers_) {
    if (now >= worker.retry_at) due.push_back(endpoint);
  }
  std::ranges::shuffle(due, random);
  std::ranges::stable_sort(due, {}, [&](const std::string& endpoint) {
    return std::pair(now < workers_.at(endpoint).avoided_until, endpoint != current_);
  });
  return due;
}

void Pool::use(const std::string& endpoint) {
  current_ = endpoint;
  clear_mismatch(endpoint);
}

void Pool::set_mismatch(const std::string& endpoint, std::string why, Time now) {
  workers_[endpoint] = {{}, now + kMismatchRetry, std::move(why)};
}

std::string Pool::why_none_suits() const {
  std::string reasons;
  for (const auto& [endpoint, worker] : workers_) {
    if (worker.mismatch.empty()) return "";
    reasons.append(reasons.empty() ? "" : "; ").append(worker.mismatch);
  }
  return reasons;
}

}  // namespace dspark::client
