#include "transport/wire/address.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <netdb.h>

#include <memory>

#include "base/bytes.hpp"
#include "base/setting_error.hpp"
#include "base/text.hpp"

namespace dspark::transport {
namespace {

constexpr std::size_t kV4Offset = 12;
constexpr Ip kV4Any = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF};

bool is_v4(const Ip& ip) { return std::equal(ip.begin(), ip.begin() + kV4Offset, kV4Any.begin()); }

std::optional<Ip> parse_ip(const std::string& text) {
  Ip ip = kV4Any;
  if (::inet_pton(AF_INET, text.c_str(), &ip[kV4Offset]) == 1) return ip;
  if (::inet_pton(AF_INET6, text.c_str(), ip.data()) == 1) return ip;
  return {};
}

}  // namespace

std::string to_string(const Ip& ip) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(is_v4(ip) ? AF_INET : AF_INET6, &ip[is_v4(ip) ? kV4Offset : 0], text.data(), text.size());
  return text.data();
}

SocketAddress::SocketAddress(const sockaddr* address) {
  storage_.ss_family = address->sa_family;
  std::memcpy(&storage_, address, size());
}

SocketAddress SocketAddress::local_of(int socket) {
  SocketAddress address;
  socklen_t size = sizeof address.storage_;
  ::getsockname(socket, address.get(), &size);
  return address;
}

SocketAddress SocketAddress::peer_of(int socket) {
  SocketAddress address;
  socklen_t size = sizeof address.storage_;
  ::getpeername(socket, address.get(), &size);
  return address;
}

socklen_t SocketAddress::size() const { return family() == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in); }

Ip SocketAddress::ip() const {
  if (family() == AF_INET6) return load<Ip>(bytes_of(storage_), offsetof(sockaddr_in6, sin6_addr));
  Ip ip = kV4Any;
  store(std::as_writable_bytes(std::span(ip)), kV4Offset, load<sockaddr_in>(bytes_of(storage_)).sin_addr);
  return ip;
}

static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));

std::uint16_t SocketAddress::port() const { return ntohs(load<sockaddr_in>(bytes_of(storage_)).sin_port); }

void SocketAddress::set_port(std::uint16_t port) {
  store(std::as_writable_bytes(std::span(&storage_, 1)), offsetof(sockaddr_in, sin_port), htons(port));
}

bool SocketAddress::is_wildcard() const { return ip() == Ip{} || ip() == kV4Any; }

bool SocketAddress::is_loopback() const {
  return is_v4(ip()) ? ip()[kV4Offset] == IN_LOOPBACKNET : ip() == std::bit_cast<Ip>(in6addr_loopback);
}

std::string SocketAddress::text() const { return HostPort{to_string(ip()), port()}.text(); }

HostPort HostPort::parse(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto port =
      colon == std::string_view::npos ? std::nullopt : parse_number<std::uint16_t>(text.substr(colon + 1));
  if (!port || host.empty() || (!bracketed && host.find(':') != std::string_view::npos)) {
    throw ConfigError(
        fmt::format("'{}' is not HOST:PORT; write it like 127.0.0.1:18620 or [::1]:18620, with a port up "
                    "to 65535",
                    printable(text)));
  }
  return {std::string(host), *port};
}

std::vector<SocketAddress> HostPort::resolve() const {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw ConfigError(fmt::format("cannot resolve '{}': {}; check the name or give an IP address", printable(host),
                                  ::gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const SocketAddress address(each->ai_addr);
    const auto same = [&](const SocketAddress& other) { return other.ip() == address.ip(); };
    if (std::none_of(addresses.begin(), addresses.end(), same)) addresses.push_back(address);
  }
  return addresses;
}

bool HostPort::is_loopback() const { return std::ranges::all_of(resolve(), &SocketAddress::is_loopback); }

std::string HostPort::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

AllowList::AllowList(const std::vector<std::string>& networks) {
  // Each new peer is compared with all of them.
  constexpr std::size_t kMaxNetworks = 16'384;
  if (networks.size() > kMaxNetworks) {
    throw SettingError({"allow"}, fmt::format("there are {} networks to allow; merge them into {} or fewer",
                                              networks.size(), kMaxNetworks));
  }
  for (const std::string& text : networks) {
    const auto [address, length] = split_once(text, '/');
    const unsigned address_bits = address.find(':') == std::string_view::npos ? 32 : 128;
    const auto ip = parse_ip(std::string(address));
    const auto bits = address.size() == text.size() ? address_bits : parse_number<unsigned>(length);
    if (!ip || !bits || *bits > address_bits) {
      throw SettingError({"allow"}, fmt::format("'{}' is not a network; write it like 192.0.2.0/24 or 2001:db8::/32",
                                                printable(text)));
    }
    networks_.push_back({*ip, *bits + 128 - address_bits});
  }
}

bool AllowList::allows(const Ip& ip) const {
  return networks_.empty() || std::any_of(networks_.begin(), networks_.end(), [&](const Network& network) {
           for (unsigned bit = 0; bit < network.prefix_bits; ++bit) {
             if (((ip[bit / 8] ^ network.ip[bit / 8]) & (0x80U >> bit % 8)) != 0) return false;
           }
           return true;
         });
}

}  // namespace dspark::transport
