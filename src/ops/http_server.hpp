#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

struct mg_context;

namespace dspark::ops {

struct Page {
  int status = 200;
  std::string text;
};

/// Serves plain-text pages by path, on threads of its own.
class HttpServer {
 public:
  using Pages = std::function<Page(std::string_view path)>;

  /// Throws ConfigError.
  HttpServer(std::string_view host_port, Pages pages);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer() = default;

  [[nodiscard]] std::uint16_t port() const;

 private:
  struct Stop {
    void operator()(mg_context* context) const;
  };

  Pages pages_;
  std::unique_ptr<mg_context, Stop> context_;
};

}  // namespace dspark::ops
