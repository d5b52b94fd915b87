#include "transport/rdma/rdma_core.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <stdexcept>

namespace dspark::transport {

void* find_rdma_function(const char* name) {
  // They are never closed, and are searched globally, so that a preloaded library can wrap a function as usual.
  for (const char* library : {"libibverbs.so.1", "librdmacm.so.1"}) {
    if (::dlopen(library, RTLD_NOW | RTLD_GLOBAL) != nullptr) continue;
    throw std::runtime_error(fmt::format("rdma-core is not installed ({})", ::dlerror()));  // NOLINT(*-mt-unsafe)
  }
  if (void* function = ::dlsym(RTLD_DEFAULT, name)) return function;
  throw std::runtime_error(fmt::format("rdma-core lacks {}; install release 35 or later", name));
}

const RdmaCore& rdma_core() {
  static const RdmaCore kFunctions;
  return kFunctions;
}

}  // namespace dspark::transport
