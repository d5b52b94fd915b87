import os

# test_rdma.py runs these folders where they belong. Those in guest/ break links, so they never run on a real machine.
NEEDS = {"device": "ROCE_ADDR", "guest": "ROCE_EMULATED"}
collect_ignore = [folder for folder, variable in NEEDS.items() if variable not in os.environ]
