#include "server/exit.hpp"

#include <cstdlib>

#include "base/log.hpp"

namespace dspark::server {

void exit_for_failed_drafter(const std::string& reason) {
  constexpr int kExitDrafterFailed = 3;
  log::error("the drafter has failed permanently, so the worker ends: {}", reason);
  log::flush();
  std::_Exit(kExitDrafterFailed);
}

}  // namespace dspark::server
