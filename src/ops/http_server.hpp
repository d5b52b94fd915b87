#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <thread>

#include "ops/http.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::ops {

/// Throws ConfigError.
transport::Socket listen_for_http(std::string_view host_port);

/// Serves plain-text pages by path, one request to a connection, on a thread of its own.
///
/// A failed probe gets a worker killed, so no peer may hold up another, and the oldest makes way for a newcomer. A
/// server with a pool of threads, such as the one that prometheus-cpp comes with, is stalled by a few silent peers.
class HttpServer {
 public:
  /// Throws ConfigError.
  HttpServer(std::string_view host_port, transport::AllowList allow, Pages pages);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer() { stop_.signal(); }

  [[nodiscard]] std::uint16_t port() const;

 private:
  struct Peer {
    transport::Socket socket;
    Time deadline;
    std::string request;
    std::string unsent;
  };

  void wait_for_events();
  void accept_peers();
  /// False once the peer has had its answer or must go.
  bool advance(Peer& peer) const;

  transport::AllowList allow_;
  Pages pages_;
  transport::Socket listener_;
  std::list<Peer> peers_;
  Time accept_again_at_;
  Event stop_;
  std::jthread thread_;
};

}  // namespace dspark::ops
