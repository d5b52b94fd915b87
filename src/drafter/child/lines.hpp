// The JSON lines that a worker and its child drafter exchange.
#pragma once

#include <string>

#include "protocol/hello.hpp"
#include "protocol/spec_fields.hpp"

namespace dspark::child {

/// The child's end of the control socket.
inline constexpr int kControlFd = 3;
inline constexpr std::size_t kMaxLineBytes = 64 << 10;

/// A line from the child.
struct Report {
  enum class Event { ready, attached, error, progress };
  enum class Kind { config, request, backend };

  Event event = Event::error;
  std::uint64_t generation = 0;
  /// With `ready`.
  protocol::Offer offer;
  bool reads_step_ids = false;
  /// With `error`.
  Kind kind = Kind::backend;
  std::string message;
};

/// Throws std::runtime_error if the line is not a report, or its geometry is not valid.
Report parse_report(std::string_view line);
std::string to_line(const Report& report);

std::string load_line(std::uint64_t generation, const PartialSpec& given, std::int64_t spin_ms);
std::string attach_line(std::uint64_t generation);

}  // namespace dspark::child
