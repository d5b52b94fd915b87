#pragma once

#include <stop_token>

#include "base/memory.hpp"
#include "transport/rdma/domain.hpp"
#include "transport/rdma/gid_table.hpp"

namespace dspark::bench {

/// The floor: two queue pairs on one port that exchange bytes and never look at them. Only the set-up is the product's.
class BareLoop {
 public:
  /// How the server replies. The default is what rdma:// does.
  struct Style {
    /// As o1rdma:// does: a WRITE, and then one with an immediate.
    bool writes = false;
    bool chained = true;
    bool inlined = true;
    /// In work requests. At most 16.
    unsigned signal_every = 1;
  };

  BareLoop(const transport::GidChoice& local, std::size_t max_request_bytes);

  /// Spins on the calling thread until it is told to stop.
  void serve(const std::stop_token& stop, Style style, std::size_t reply_bytes);
  void call(std::size_t request_bytes);

 private:
  struct End {
    End(const transport::Domain& domain, std::size_t buffer_bytes);

    void connect(const transport::GidChoice& local, const End& peer);
    void post_receive();
    /// Whether a message has come.
    bool poll();

    Mapping buffer;
    transport::Owned<ibv_mr> region;
    transport::Owned<ibv_cq> completions;
    transport::Owned<ibv_qp> pair;
  };

  std::shared_ptr<const transport::Domain> domain_;
  End server_;
  End client_;
};

}  // namespace dspark::bench
