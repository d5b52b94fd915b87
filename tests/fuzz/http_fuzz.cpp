// Whatever a peer sends, the answer is one well-formed response that repeats nothing of it in its headers.
#include "ops/http.hpp"

#include "base/text.hpp"
#include "fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dspark;
  const std::string_view request(reinterpret_cast<const char*>(data), size);
  if (!ops::is_whole_request(request)) return 0;
  const std::string response = ops::respond_to(request, [](std::string_view path) {
    REQUIRE(path.find_first_of(" ?\r\n") == std::string_view::npos);
    return ops::Page{.text = std::string(path)};
  });
  const std::size_t head_bytes = response.find("\r\n\r\n") + 4;
  const std::string_view head = std::string_view(response).substr(0, head_bytes);
  const bool is_served = request.starts_with("GET ") || request.starts_with("HEAD ");
  REQUIRE(head.starts_with(is_served ? "HTTP/1.1 200 " : "HTTP/1.1 405 ") && std::ranges::count(head, '\n') == 6);
  constexpr std::string_view kLength = "Content-Length: ";
  const auto length =
      parse_number<std::size_t>(split_once(head.substr(head.find(kLength) + kLength.size()), '\r').first);
  REQUIRE(length && response.size() == head_bytes + (request.starts_with("HEAD ") ? 0 : *length));
  return 0;
}
