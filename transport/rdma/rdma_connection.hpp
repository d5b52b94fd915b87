// A worker's end of o1rdma:// and of rdma://.
#pragma once

#include "transport/rdma/cm.hpp"
#include "transport/rdma/domain.hpp"
#include "transport/rdma/gid_table.hpp"
#include "transport/server/connection.hpp"
#include "transport/wire/ofl.hpp"
#include "transport/wire/priority.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::transport {

/// Connects a queue pair to the hello's. Takes the socket only if that works; otherwise throws.
std::unique_ptr<Connection> make_ofl_rdma_connection(Socket& socket, const std::string& peer, const ofl::Hello& hello,
                                                     std::shared_ptr<const Domain> domain, const GidChoice& local,
                                                     Priority priority);

/// The same for a request, which it accepts when it is started. The id's context then points to the connection.
std::unique_ptr<Connection> make_cm_connection(Owned<rdma_cm_id>& request, const std::string& peer,
                                               const cm::ConnectData& asked, const Proof& proof,
                                               std::shared_ptr<const Domain> domain, Priority priority);

}  // namespace dspark::transport
