#include "transport/rdma/rdma_link.hpp"

namespace dspark::transport {
namespace {

constexpr std::size_t kOflFramingBytes = sizeof(ofl::Header) + sizeof(ofl::ReplyRange);

/// The pieces that the device cannot gather are copied in behind the prefix.
std::size_t outbox_bytes(const LinkShape& shape, std::size_t max_gather) {
  return kOflFramingBytes + std::max(shape.max_prefix_bytes, shape.probe.size()) +
         (max_gather > shape.max_pieces ? 0 : shape.limits.request_bytes);
}

}  // namespace

RdmaLink::RdmaLink(SetupChannel setup, const std::shared_ptr<const Domain>& domain, const LinkShape& shape)
    : Link(setup.id ? Scheme::rdma : Scheme::o1rdma, shape.limits),
      setup_(std::move(setup)),
      max_gather_(shape.piece_memory.empty() ? 1 : std::min(domain->max_gather(), 1 + shape.max_pieces)),
      outbox_(Mapping::anonymous(outbox_bytes(shape, max_gather_))),
      inbox_(Mapping::anonymous(kReplyOffset + shape.limits.reply_bytes)),
      outbox_region_(domain->register_memory(outbox_.bytes(), 0)),
      inbox_region_(domain->register_memory(
          inbox_.bytes(), is_ofl() ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_LOCAL_WRITE)),
      pair_(domain, max_gather_) {
  gather_.reserve(max_gather_);
}

void RdmaLink::post_receive() {
  if (std::exchange(receive_posted_, true)) return;
  // ofl's reply is written to memory, and its receive only carries the immediate.
  pair_.post_receive(is_ofl() ? ibv_sge{} : piece_of(*inbox_region_, inbox_.bytes().subspan(kReplyOffset)));
}

std::size_t RdmaLink::write_ofl_header(const Call& call) {
  const auto inbox_address = reinterpret_cast<std::uintptr_t>(inbox_.bytes().data());
  request_ = {.op = call.op,
              .range_count = 1,
              .request_id = request_.request_id + 1,
              .generation = call.seq,
              .payload_bytes = static_cast<std::uint32_t>(call.message_bytes()),
              .reply_capacity = limits().reply_bytes,
              .response_address = inbox_address,
              .response_rkey = inbox_region_->rkey};
  store(outbox_.bytes(), 0, request_);
  store(outbox_.bytes(), sizeof request_,
        ofl::ReplyRange{inbox_address + kReplyOffset, inbox_region_->rkey, request_.reply_capacity});
  return kOflFramingBytes;
}

Path RdmaLink::path() const {
  const ibv_qp_attr attributes = pair_.query(IBV_QP_PATH_MTU | IBV_QP_PORT);
  return {128U << attributes.path_mtu, std::string(device_name(pair_.domain().device())), attributes.port_num};
}

bool RdmaLink::begin(const Call& call) {
  if (call.message_bytes() > limits().request_bytes) {
    fail("the request is larger than max_req");
    return true;
  }
  std::size_t copied_bytes = is_ofl() ? write_ofl_header(call) : 0;
  const auto copy_in = [&](Bytes bytes) {
    copy_bytes(bytes, outbox_.bytes().subspan(copied_bytes));
    copied_bytes += bytes.size();
  };
  copy_in(call.prefix);
  std::span<const Bytes> pieces = call.pieces;
  for (; pieces.size() >= max_gather_; pieces = pieces.subspan(1)) copy_in(pieces.front());

  gather_.clear();
  // To some devices a piece of length 0 means 2 GiB.
  if (copied_bytes > 0) gather_.push_back(piece_of(*outbox_region_, outbox_.bytes().first(copied_bytes)));
  for (const Bytes piece : pieces) {
    if (!piece.empty()) gather_.push_back(pair_.domain().piece(piece));
  }
  ibv_send_wr request = send_request(gather_);
  post_receive();
  pair_.post_sends({&request, 1});
  return true;
}

Progress RdmaLink::receive_some() {
  pair_.poll();
  if (pair_.error() != nullptr) return fail(pair_.error());
  const auto received = pair_.take_received();
  if (!received) return failed() ? Progress::failed : Progress::pending;
  receive_posted_ = false;
  if (!is_ofl()) {
    reply_bytes_ = received->byte_len;
    return received->opcode == IBV_WC_RECV ? Progress::done : fail("the reply is not a SEND");
  }
  const auto response = load<ofl::Header>(inbox_.bytes());
  if (received->opcode != IBV_WC_RECV_RDMA_WITH_IMM || !ofl::answers(response, request_) ||
      be32toh(received->imm_data) != static_cast<std::uint32_t>(request_.request_id)) {
    return fail("the ofl response does not fit the request");
  }
  reply_bytes_ = response.payload_bytes;
  return Progress::done;
}

bool RdmaLink::wait_to_receive(const Deadline& deadline) {
  const int completions = pair_.arm();
  if (pair_.poll()) return true;
  if (!deadline.wait_for({completions, POLLIN, 0}, setup_.fd())) return false;
  if (has_hung_up()) fail("the worker or the device went away");
  return true;
}

}  // namespace dspark::transport
