#include "ops/http.hpp"

#include <fmt/format.h>

#include "base/text.hpp"

namespace dspark::ops {

bool is_whole_request(std::string_view received) {
  return received.find("\n\r\n") != std::string_view::npos || received.find("\n\n") != std::string_view::npos;
}

std::string respond_to(std::string_view request, const Pages& pages) {
  const auto [method, rest] = split_once(request, ' ');
  const Page page = method == "GET" || method == "HEAD" ? pages(rest.substr(0, rest.find_first_of(" ?\r\n")))
                                                        : Page{"405 Method Not Allowed", "use GET\n"};
  return fmt::format(
      "HTTP/1.1 {}\r\nAllow: GET, HEAD\r\nConnection: close\r\nContent-Length: {}\r\n"
      "Content-Type: text/plain; version=0.0.4\r\n\r\n{}",
      page.status, page.text.size(), method == "HEAD" ? "" : page.text);
}

}  // namespace dspark::ops
