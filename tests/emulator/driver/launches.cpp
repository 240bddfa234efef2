// Modules, functions and launches.
#include <cstdio>
#include <fstream>
#include <iterator>

#include "driver.h"

namespace {

constexpr u32 DEFAULT_SHARED = 48 << 10;
constexpr int COOPERATIVE = 2, CLUSTER_DIMENSION = 4, PROGRAMMATIC_SERIALIZATION = 6;

struct Loaded : Object {
  Loaded(const string &text, Context &context) : module(text, &context), context(context) {}
  Module module;
  Context &context;
  std::map<string, Function *> functions;
};

struct LaunchConfig {
  u32 grid[3], block[3], shared;
  Stream *stream;
  struct Attribute { int id, padding; u32 value[16]; } *attributes;
  u32 count;
};

// The newest PTX that a driver takes. CUDA 12.6 brought none, and 13.0 brought 9.0.
int newest_ptx(int driver) {
  const int major = driver / 1000, minor = driver % 1000 / 10;
  return (major - 4) * 10 + minor - (major == 12 && minor >= 6);
}

// compilers.py makes a "cubin" of a first line that names its toolkit, and then the PTX.
Loaded *load(const char *image) {
  Context &context = current_context();
  int toolkit = 0;
  const bool is_cubin = sscanf(image, "\177ELF emulated, CUDA %d", &toolkit) == 1;
  Loaded *made = new Loaded(is_cubin ? strchr(image, '\n') + 1 : image, context);
  const string &target = made->module.target;
  const int built = atoi(target.c_str() + 3), card = setting("CAPABILITY"), driver = setting("DRIVER");
  if (toolkit > driver / 1000) fail(INVALID_IMAGE, "a cubin from CUDA %d does not load on this driver", toolkit);
  if (!is_cubin && made->module.version > newest_ptx(driver)) fail(UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver");
  const bool keeps_to_major = is_cubin || target.back() == 'f';
  if (built > card || (target.back() == 'a' && built != card) || (keeps_to_major && built / 10 != card / 10))
    fail(NO_BINARY_FOR_GPU, "code for %s does not run on sm_%d", target.c_str(), card);
  return made;
}

Work configured(const LaunchConfig &config, Function *function, void **parameters, void **extra) {
  KernelCall call{function, {}, {}, config.shared, parameters, extra};
  std::copy_n(config.grid, 3, call.grid), std::copy_n(config.block, 3, call.block);
  Work work = work_of(call);
  for (u32 at = 0; at < config.count; ++at) set_attribute(work, config.attributes[at].id, config.attributes[at].value);
  return work;
}

void launch(Stream *stream, Work work) { check_launch(work), enqueue(stream, std::move(work)); }

}  // namespace

Work work_of(const KernelCall &call) {
  Work work;
  Launch &launch = work.launch;
  work.function = &live(call.function), launch.kernel = &call.function->kernel, launch.shared = call.shared;
  std::copy_n(call.grid, 3, launch.grid), std::copy_n(call.block, 3, launch.block);
  if (launch.kernel->cluster[0]) std::copy_n(launch.kernel->cluster, 3, launch.cluster);
  const vector<Parameter> &parameters = launch.kernel->parameters;
  if (call.extra || (!call.parameters && !parameters.empty())) fail(NOT_SUPPORTED, "the emulator takes arguments only as a table");
  launch.parameters.resize(launch.kernel->parameter_bytes);
  for (size_t at = 0; at < parameters.size(); ++at) memcpy(&launch.parameters[parameters[at].offset], call.parameters[at], parameters[at].size);
  return work;
}

void set_attribute(Work &work, int attribute, const u32 *value) {
  if (attribute == COOPERATIVE) work.is_cooperative = *value;
  if (attribute == CLUSTER_DIMENSION) std::copy_n(value, 3, work.launch.cluster);
  if (attribute == PROGRAMMATIC_SERIALIZATION) work.launch.overlaps = *value && setting("CAPABILITY") >= 90;
}

void check_launch(const Work &work) {
  const Launch &launch = work.launch;
  const Kernel &kernel = *launch.kernel;
  const char *name = kernel.name.c_str();
  if (!launch.blocks() || launch.grid[0] > INT32_MAX || launch.grid[1] > 65535 || launch.grid[2] > 65535)
    fail(INVALID_VALUE, "kernel %s cannot have a grid of (%u, %u, %u)", name, launch.grid[0], launch.grid[1], launch.grid[2]);
  if (!launch.threads() || launch.threads() > std::min(kernel.max_threads, 1024u) || launch.block[2] > 64)
    fail(INVALID_VALUE, "kernel %s cannot have %u threads", name, launch.threads());
  if (launch.shared > work.function->max_dynamic_shared)
    fail(INVALID_VALUE, "kernel %s is given %u bytes of shared memory, and its limit is %u", name, launch.shared, work.function->max_dynamic_shared);
  const u32 largest = setting("CAPABILITY") < 90 ? 1 : work.function->allows_large_clusters ? 16 : 8;
  for (int axis = 0; axis < 3; ++axis)
    if (launch.cluster_size() - 1 >= largest || launch.grid[axis] % launch.cluster[axis])
      fail(INVALID_CLUSTER_SIZE, "kernel %s cannot have clusters of %u in a grid of %lu", name, launch.cluster_size(), launch.blocks());
  const u64 room = setting("PROCESSORS") * blocks_per_processor(kernel, launch.threads(), launch.shared);
  if (work.is_cooperative && launch.blocks() > room)
    fail(COOPERATIVE_LAUNCH_TOO_LARGE, "kernel %s has %lu blocks, and %lu can be resident", name, launch.blocks(), room);
}

API(cuModuleLoadData, (Loaded **module, const char *image), { *module = load(image); })
API(cuModuleLoadDataEx, (Loaded **module, const char *image, unsigned, void *, void **), { *module = load(image); })
API(cuModuleLoad, (Loaded **module, const char *path), {
  std::ifstream file(path);
  if (!file) fail(FILE_NOT_FOUND, "%s cannot be read", path);
  *module = load(string(std::istreambuf_iterator<char>(file), {}).c_str());
})
API(cuModuleUnload, (Loaded *module), {
  for (auto &[name, function] : live(module).functions) function->is_destroyed = true;
  module->is_destroyed = true;
})
API(cuModuleGetFunction, (Function **function, Loaded *module, const char *name), {
  if (!live(module).module.has_kernel(name)) fail(NOT_FOUND, "the module has no kernel %s", name);
  if (!module->functions.count(name)) {
    Function *made = new Function(module->module, name, module->context);
    made->max_dynamic_shared = DEFAULT_SHARED - std::min(made->kernel.static_shared, DEFAULT_SHARED);
    module->functions[name] = made;
  }
  *function = module->functions[name];
})
API(cuModuleGetGlobal_v2, (u64 *address, size_t *size, Loaded *module, const char *name), {
  const auto found = live(module).module.variables.find(name);
  if (found == module->module.variables.end()) fail(NOT_FOUND, "the module has no variable %s", name);
  if (address) *address = found->second.address;
  if (size) *size = found->second.size;
})

// By CUfunction_attribute.
API(cuFuncSetAttribute, (Function *function, int attribute, int value), {
  if (attribute == 14) live(function).allows_large_clusters = value;
  if (attribute != 8) return;
  if (value < 0 || value + live(function).kernel.static_shared > setting("SHARED_BYTES"))
    fail(INVALID_VALUE, "kernel %s cannot have %d bytes of dynamic shared memory", function->kernel.name.c_str(), value);
  function->max_dynamic_shared = value;
})
API(cuFuncGetAttribute, (int *value, int attribute, Function *function), {
  const Kernel &kernel = live(function).kernel;
  *value = attribute == 0 ? kernel.max_threads : attribute == 1 ? kernel.static_shared : attribute == 3 ? kernel.local_bytes
         : attribute == 4 ? 32 : attribute == 8 ? function->max_dynamic_shared : 0;
})
API(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *blocks, Function *function, int threads, size_t shared), {
  if (threads <= 0) fail(INVALID_VALUE, "a block has no threads");
  *blocks = shared > live(function).max_dynamic_shared ? 0 : blocks_per_processor(function->kernel, threads, shared);
})
API(cuOccupancyMaxActiveClusters, (int *clusters, Function *function, const LaunchConfig *config), {
  static u64 zeros[512];
  vector<void *> parameters(live(function).kernel.parameters.size(), zeros);
  const Launch shape = configured(*config, function, parameters.data(), nullptr).launch;
  *clusters = setting("PROCESSORS") * blocks_per_processor(function->kernel, shape.threads(), shape.shared) / shape.cluster_size();
})

API(cuLaunchKernel, (Function *function, u32 x, u32 y, u32 z, u32 across, u32 down, u32 deep, u32 shared, Stream *stream, void **parameters, void **extra), {
  launch(stream, work_of({function, {x, y, z}, {across, down, deep}, shared, parameters, extra}));
})
API(cuLaunchCooperativeKernel, (Function *function, u32 x, u32 y, u32 z, u32 across, u32 down, u32 deep, u32 shared, Stream *stream, void **parameters), {
  Work work = work_of({function, {x, y, z}, {across, down, deep}, shared, parameters, nullptr});
  work.is_cooperative = true;
  launch(stream, std::move(work));
})
API(cuLaunchKernelEx, (const LaunchConfig *config, Function *function, void **parameters, void **extra), {
  launch(config->stream, configured(*config, function, parameters, extra));
})
