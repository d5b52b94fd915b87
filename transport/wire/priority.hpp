#pragma once

#include <cstdint>

namespace dspark::transport {

inline constexpr std::uint8_t kMaxServiceLevel = 15;

/// How one end marks its RDMA packets. On rdma://, a 0 keeps what the path has.
struct Priority {
  std::uint8_t traffic_class = 0;
  std::uint8_t service_level = 0;
};

}  // namespace dspark::transport
