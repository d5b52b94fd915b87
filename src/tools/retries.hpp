#pragma once

#include <filesystem>
#include <map>

#include "transport/client/link.hpp"

namespace dspark::tools {

/// Counts an RDMA port's retries and their causes, for all of its users, from now on.
class RetryCounters {
 public:
  /// By the driver's own names.
  using Counts = std::map<std::string, std::uint64_t>;

  explicit RetryCounters(const transport::Path& path);

  /// Empty without RDMA, or if the driver has no such counters.
  [[nodiscard]] Counts since_start() const;

 private:
  [[nodiscard]] Counts read() const;

  std::filesystem::path folder_;
  Counts at_start_;
};

}  // namespace dspark::tools
