// What real devices report, which Soft-RoCE cannot.
#include <gtest/gtest.h>

#include "transport/rdma/devices.hpp"

namespace dspark::transport {
namespace {

TEST(Fabric, FollowsFromTheTransportAndTheLinkLayer) {
  EXPECT_EQ(fabric_of(IBV_TRANSPORT_IB, IBV_LINK_LAYER_ETHERNET), Fabric::roce);
  EXPECT_EQ(fabric_of(IBV_TRANSPORT_IB, IBV_LINK_LAYER_INFINIBAND), Fabric::infiniband);
  EXPECT_EQ(fabric_of(IBV_TRANSPORT_IWARP, IBV_LINK_LAYER_ETHERNET), Fabric::iwarp);
  EXPECT_EQ(fabric_of(IBV_TRANSPORT_UNSPECIFIED, IBV_LINK_LAYER_UNSPECIFIED), Fabric::other) << "EFA";
  EXPECT_EQ(fabric_of(IBV_TRANSPORT_USNIC_UDP, IBV_LINK_LAYER_ETHERNET), Fabric::other);
}

}  // namespace
}  // namespace dspark::transport
