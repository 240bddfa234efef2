// Compiles only if the support library's driver.h agrees with cuda.h.
#include <cuda.h>

#include "driver.h"

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours);
#define FIELD(ours, field, theirs, name) SAME(offsetof(ours, field), offsetof(theirs, name))

SAME(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY)
SAME(MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
SAME(CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
SAME(CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
SAME(MAX_DYNAMIC_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
SAME(PREFERRED_CARVEOUT, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
SAME(LAUNCH_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
SAME(LAUNCH_PROGRAMMATIC, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
SAME(PROGRAMMATIC_PORT, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)
SAME(PROGRAMMATIC_EDGE, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
SAME(HOST_MEMORY_MAPPED, CU_MEMHOSTALLOC_DEVICEMAP)
SAME(EVENT_WITHOUT_TIMING, CU_EVENT_DISABLE_TIMING)
SAME(STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING)
SAME(CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED)
SAME(NO_INTERLEAVE, CU_TENSOR_MAP_INTERLEAVE_NONE)
SAME(FETCH_128_BYTES, CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
SAME(FILL_WITH_ZEROS, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)

SAME(sizeof(launch_attribute), sizeof(CUlaunchAttribute))
FIELD(launch_attribute, value, CUlaunchAttribute, value)
SAME(sizeof(launch_config), sizeof(CUlaunchConfig))
FIELD(launch_config, shared, CUlaunchConfig, sharedMemBytes)
FIELD(launch_config, stream, CUlaunchConfig, hStream)
FIELD(launch_config, attributes, CUlaunchConfig, attrs)
FIELD(launch_config, count, CUlaunchConfig, numAttrs)
SAME(sizeof(node_parameters), sizeof(CUDA_KERNEL_NODE_PARAMS))
FIELD(node_parameters, shared, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes)
FIELD(node_parameters, arguments, CUDA_KERNEL_NODE_PARAMS, kernelParams)
SAME(sizeof(edge_data), sizeof(CUgraphEdgeData))
FIELD(edge_data, from_port, CUgraphEdgeData, from_port)
FIELD(edge_data, type, CUgraphEdgeData, type)
