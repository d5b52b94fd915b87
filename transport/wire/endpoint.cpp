#include "transport/wire/endpoint.hpp"

#include <fmt/format.h>

#include <set>

#include "base/text.hpp"
#include "dspark/error.hpp"
#include "transport/medium.hpp"

namespace dspark::transport {
namespace {

Scheme parse_scheme(std::string_view name) {
  std::string known;
  for (const SchemeInfo& scheme : schemes()) {
    if (name == scheme.name) return scheme.id;
    known += fmt::format("{}{}://", known.empty() ? "" : ", ", scheme.name);
  }
  throw ConfigError(fmt::format("'{}://' is no scheme; use {} or a bare HOST:PORT", printable(name), known));
}

void apply_option(std::string_view option, Endpoint& endpoint) {
  const auto [key, value] = split_once(option, '=');
  const auto number = parse_number<std::uint32_t>(value);
  if (key == "bind" && !value.empty()) {
    endpoint.bind = HostPort{std::string(value), 0}.resolve().front();
  } else if (key == "dev" && !value.empty()) {
    endpoint.device = value;
  } else if (key == "gid" && number) {
    endpoint.gid_index = number;
  } else if (key == "tclass" && number && *number <= UINT8_MAX) {
    endpoint.priority.traffic_class = static_cast<std::uint8_t>(*number);
  } else if (key == "sl" && number && *number <= kMaxServiceLevel) {
    endpoint.priority.service_level = static_cast<std::uint8_t>(*number);
  } else if (key == "max_req" && number) {
    endpoint.max_request_bytes = number;
  } else if (key == "max_resp" && number) {
    endpoint.max_reply_bytes = number;
  } else {
    throw ConfigError(fmt::format(
        "'{}' is no endpoint option; there are bind=IP, dev=NAME, gid=INDEX, tclass=0..255, sl=0..15, max_req=BYTES "
        "and max_resp=BYTES",
        printable(option)));
  }
}

}  // namespace

Endpoint Endpoint::parse(std::string_view text) {
  Endpoint endpoint;
  if (const std::size_t at = text.find("://"); at != std::string_view::npos) {
    endpoint.scheme = parse_scheme(text.substr(0, at));
    text.remove_prefix(at + 3);
  }
  auto [address, options] = split_once(text, '?');
  if (address.ends_with('/')) address.remove_suffix(1);
  endpoint.worker = HostPort::parse(address);
  while (!options.empty()) {
    const auto [option, rest] = split_once(options, '&');
    apply_option(option, endpoint);
    options = rest;
  }
  return endpoint;
}

std::vector<std::string> split_endpoints(std::string_view list) {
  constexpr std::ptrdiff_t kMaxEndpoints = 1024;
  if (std::ranges::count(list, ',') >= kMaxEndpoints) {
    throw ConfigError(fmt::format("there are over {} endpoints; give fewer, or one name for them all", kMaxEndpoints));
  }
  std::vector<std::string> endpoints;
  do {
    const auto [first, rest] = split_once(list, ',');
    Endpoint::parse(endpoints.emplace_back(trimmed(first)));
    list = rest;
  } while (!list.empty());
  return endpoints;
}

std::vector<std::string> expand_endpoint(const std::string& endpoint) try {
  const std::size_t scheme_end = endpoint.find("://");
  const std::string scheme = scheme_end == std::string::npos ? "" : endpoint.substr(0, scheme_end + 3);
  const std::string options = endpoint.substr(std::min(endpoint.find('?'), endpoint.size()));
  const std::vector<SocketAddress> addresses = Endpoint::parse(endpoint).worker.resolve();
  // One address in each family is one worker, and the dialer tries both.
  const auto v6_count = std::ranges::count(addresses, AF_INET6, &SocketAddress::family);
  if (v6_count <= 1 && std::ssize(addresses) - v6_count <= 1) return {endpoint};
  // Nothing tells which addresses belong together, or in which family the workers listen.
  std::set<std::string> workers;
  for (const SocketAddress& address : addresses) workers.insert(scheme + address.text().append(options));
  return {workers.begin(), workers.end()};
} catch (const ConfigError&) {
  return {endpoint};
}

}  // namespace dspark::transport
