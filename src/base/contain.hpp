#pragma once

#include <exception>

#include "base/log.hpp"

namespace dspark {

/// Runs code that the library's user supplied. What it throws is logged and goes no further, since on a thread of ours
/// it would abort their program. False if it threw.
template <typename Call>
bool contain(log::Limited& log, const char* what, Call call) {
  try {
    call();
    return true;
  } catch (const std::exception& error) {
    log("{} failed: {}", what, error.what());
  } catch (...) {
    log("{} failed with an exception of an unknown type", what);
  }
  return false;
}

}  // namespace dspark
