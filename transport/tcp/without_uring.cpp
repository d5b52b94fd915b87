// Stands in for uring.cpp in a build without liburing. No ring can be made, so only the constructor ever runs.
#include <stdexcept>

#include "transport/tcp/uring.hpp"

namespace dspark::transport {

Uring::Uring(unsigned /*max_operations*/) {
  throw std::runtime_error("this build has no io_uring, which needs liburing 2.3 or later");
}

void Uring::Close::operator()(io_uring* /*ring*/) const {}
void Uring::queue_receive(Operation& /*operation*/, int /*socket*/, MutableBytes /*into*/) {}
void Uring::queue_send(Operation& /*operation*/, int /*socket*/, Bytes /*bytes*/) {}
void Uring::turn() {}
int Uring::fd() const { return -1; }

}  // namespace dspark::transport
