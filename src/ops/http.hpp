// As much of HTTP as probes and scrapes need. It does no I/O.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace dspark::ops {

struct Page {
  std::string_view status = "200 OK";
  std::string text;
};

using Pages = std::function<Page(std::string_view path)>;

bool is_whole_request(std::string_view received);
std::string respond_to(std::string_view request, const Pages& pages);

}  // namespace dspark::ops
