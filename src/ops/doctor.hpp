#pragma once

#include <optional>
#include <string>
#include <vector>

#include "transport/rdma/gid_table.hpp"

namespace dspark::ops {

struct Finding {
  /// A warning costs speed or a transport. A failure stops what was asked for.
  enum class Verdict { ok, warn, fail };

  std::string subject;
  Verdict verdict = Verdict::ok;
  std::string detail;
  std::string fix;
};

/// The part of `examine_machine` that depends on the table of ports alone.
std::vector<Finding> examine_ports(const std::vector<transport::RdmaPort>& ports,
                                   const std::optional<transport::Ip>& address);

/// Looks at this machine as a home for a worker that locks so much memory and, if given, serves RDMA on that address.
std::vector<Finding> examine_machine(const std::optional<transport::Ip>& address, std::size_t locked_bytes);

}  // namespace dspark::ops
