#pragma once

#include "dspark/server.hpp"

namespace dspark::server {

/// With connections enough for its engines. Throws ConfigError.
ServerOptions completed(ServerOptions options);

/// Of the buffers that such a server locks in memory.
std::size_t buffers_bytes(const ServerOptions& options, const Geometry& geometry);

/// Throws ConfigError if a server could not start with these, whatever its drafter. It serves and writes nothing.
void check_options(const ServerOptions& given);

}  // namespace dspark::server
