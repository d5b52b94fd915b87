// The one place that knows every medium.
#include <array>

#include "transport/medium.hpp"

namespace dspark {
namespace transport {

// Each is defined in its folder's medium.cpp.
Medium tcp_medium();
Medium rdma_medium();
Medium shm_medium();

std::span<const Medium> media() {
  static const std::array kMedia = {tcp_medium(), rdma_medium(), shm_medium()};
  return kMedia;
}

const std::vector<SchemeInfo>& schemes() {
  // Never destroyed, since other threads may still log a scheme's name during exit.
  static const auto* const kAll = [] {
    auto* const all = new std::vector<SchemeInfo>;
    for (const Medium& medium : media()) all->insert(all->end(), medium.schemes.begin(), medium.schemes.end());
    return all;
  }();
  return *kAll;
}

const SchemeInfo& scheme_info(Scheme scheme) {
  static constexpr SchemeInfo kCustom{Scheme::custom, "custom"};
  for (const SchemeInfo& info : schemes()) {
    if (info.id == scheme) return info;
  }
  return kCustom;
}

}  // namespace transport

std::string_view to_string(Scheme scheme) { return transport::scheme_info(scheme).name; }

}  // namespace dspark
