#include "ops/http_server.hpp"

#include <civetweb.h>
#include <fmt/core.h>

#include "base/thread.hpp"
#include "dspark/error.hpp"
#include "transport/address.hpp"

namespace dspark::ops {
namespace {

int answer(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const Page page =
      (*static_cast<HttpServer::Pages*>(request.user_data))(request.local_uri != nullptr ? request.local_uri : "");
  const std::string response = fmt::format(
      "HTTP/1.1 {} {}\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
      page.status, mg_get_response_code_text(connection, page.status), page.text.size(),
      std::string_view(request.request_method) == "HEAD" ? "" : page.text);
  mg_write(connection, response.data(), response.size());
  return page.status;
}

}  // namespace

void HttpServer::Stop::operator()(mg_context* context) const { mg_stop(context); }

HttpServer::HttpServer(std::string_view host_port, Pages pages) : pages_(std::move(pages)) {
  [[maybe_unused]] static const unsigned initialised = mg_init_library(0);
  const std::string address = transport::HostPort::parse(host_port).resolve().front().text();
  // The timeout keeps silent peers from holding the few threads for long.
  std::array<const char*, 7> options = {"listening_ports",    address.c_str(), "num_threads", "4",
                                        "request_timeout_ms", "1000"};
  mg_callbacks callbacks{};
  callbacks.begin_request = answer;
  const SignalsBlocked for_the_new_threads;
  context_.reset(mg_start(&callbacks, &pages_, options.data()));
  if (!context_) {
    throw ConfigError(
        fmt::format("cannot serve --metrics on {}; choose a free port on an address of this machine", address));
  }
}

std::uint16_t HttpServer::port() const {
  mg_server_port listener{};
  mg_get_server_ports(context_.get(), 1, &listener);
  return static_cast<std::uint16_t>(listener.port);
}

}  // namespace dspark::ops
