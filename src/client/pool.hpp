#pragma once

#include <map>
#include <random>
#include <string>
#include <vector>

#include "base/clock.hpp"

namespace dspark::client {

/// The workers that a client may use, and in which order to try them. It has no I/O, and is told the time.
///
/// The one in use comes first, since it may still have the windows. The others follow in a random order, which spreads
/// clients without their knowing of each other. Those that have lately been trouble come last.
class Pool {
 public:
  static constexpr Duration kAvoidedFor = std::chrono::seconds{30};
  static constexpr Duration kMismatchRetry = std::chrono::seconds{10};

  /// Forgets the workers that are no longer listed.
  void update(const std::vector<std::string>& endpoints);
  /// Those that are due to be tried.
  [[nodiscard]] std::vector<std::string> order(Time now, std::mt19937_64& random) const;

  /// Empty at first.
  [[nodiscard]] const std::string& current() const { return current_; }
  void use(const std::string& endpoint);
  /// It was silent, too slow or draining. It stays a last resort.
  void avoid(const std::string& endpoint, Time now) { workers_[endpoint].avoided_until = now + kAvoidedFor; }
  /// It cannot serve this client, unless it is changed.
  void set_mismatch(const std::string& endpoint, std::string why, Time now);
  void clear_mismatch(const std::string& endpoint) { workers_[endpoint].mismatch.clear(); }

  /// Why each worker does not suit the client, if none does. Otherwise empty.
  [[nodiscard]] std::string why_none_suits() const;

 private:
  struct Worker {
    Time avoided_until;
    Time retry_at;
    std::string mismatch;
  };

  std::map<std::string, Worker> workers_;
  std::string current_;
};

}  // namespace dspark::client
