#include "tools/bare_connection.hpp"

#include <fmt/format.h>

#include "client/messages.hpp"
#include "protocol/step.hpp"

namespace dspark::tools {

BareConnection::BareConnection(const Remote& remote, bool for_steps)
    : geometry_(remote.spec.geometry),
      row_count_(for_steps ? std::min(geometry_.window, geometry_.max_rows) : 0),
      timeout_(remote.timeout),
      rows_(row_count_ * RowFormat::of(geometry_).row_bytes()),
      dialer_(remote.endpoint, for_steps ? client::link_shape(geometry_, rows_) : client::small_link_shape(),
              transport::Key::load(remote.key_file)) {}

std::optional<protocol::Offer> BareConnection::ask_offer() {
  return client::ask_offer(*link_, {Clock::now() + timeout_});
}

std::string BareConnection::connect() {
  transport::Dialed dialed = dialer_.dial(timeout_);
  link_ = std::move(dialed.link);
  return std::move(dialed.description);
}

Duration BareConnection::ping() {
  const protocol::Header request{.op = protocol::Op::ping, .seq = ++last_seq_};
  const Time sent = Clock::now();
  const Bytes reply = link_->call({static_cast<std::uint16_t>(request.op), request.seq, bytes_of(request), {}},
                                  {sent + timeout_}, sent + spin_.next());
  const Duration taken = Clock::now() - sent;
  spin_.waited(taken);
  const auto header = client::reply_header(reply, request);
  if (!header) throw std::runtime_error("the reply to PING is not dspark-v1");
  if (header->status != FrameStatus::ok) {
    throw std::runtime_error(fmt::format("PING was answered {}", to_string(header->status)));
  }
  return taken;
}

void BareConnection::cut_off_request(double share) {
  const Bytes rows = rows_;
  protocol::StepRequest step{.head = {.entry_count = 1,
                                      .row_count = row_count_,
                                      .row_bytes = static_cast<std::uint32_t>(RowFormat::of(geometry_).row_bytes())}};
  step.entries[0] = {.flags = protocol::kNewGeneration, .row_count = row_count_, .anchor_pos = row_count_};
  std::array<std::byte, protocol::max_step_prefix_bytes(1)> prefix{};
  const std::size_t table_bytes =
      protocol::write_step_prefix(step, MutableBytes(prefix).subspan(sizeof(protocol::Header)));
  // RDMA may deliver all of it before the kill. No session has the id 0, so it changes nothing even then.
  const protocol::Header request{.op = protocol::Op::step,
                                 .seq = ++last_seq_,
                                 .body_bytes = static_cast<std::uint32_t>(table_bytes + rows.size())};
  store(prefix, 0, request);
  const transport::Call call{static_cast<std::uint16_t>(request.op),
                             request.seq,
                             Bytes(prefix).first(sizeof request + table_bytes),
                             {&rows, 1}};
  const auto bytes = static_cast<std::size_t>(share * static_cast<double>(call.message_bytes()));
  if (!link_->begin(call)) link_->send_some(std::max<std::size_t>(bytes, 1));
  link_->kill();
  link_.reset();
}

}  // namespace dspark::tools
