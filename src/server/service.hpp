#pragma once

#include "transport/server/greeting.hpp"
#include "worker/figures.hpp"

namespace dspark::server {

/// How the network transport recognises dspark-v1.
transport::Service dspark_service(worker::Figures& figures);

}  // namespace dspark::server
