// Modules, and launches of their kernels.
#include <regex>

#include "driver.h"

namespace {

// What NVIDIA's assembler says of a module.
std::string assemble(const std::string& id, const std::string& target) {
    std::string ptxas = setting("CUDASIM_PTXAS");
    std::string name = id + "." + target, report = recall(name);
    if (ptxas.empty() || !report.empty()) return report;
    FILE* output =
        popen(format("'%s' -v -arch=%s -o /dev/null '%s.ptx' 2>&1", ptxas.c_str(), target.c_str(), cached(id).c_str())
                  .c_str(),
              "re");
    for (int letter; (letter = fgetc(output)) != EOF;) report += char(letter);
    REQUIRE(pclose(output) == 0, INVALID_PTX, "%s", report.c_str());
    return keep(name, report), report;
}

CUmodule load(const std::string& ptx) {
    std::string id = digest(ptx);
    keep(id + ".ptx", ptx);
    Module parsed;
    try {
        parsed = parse(ptx);
    } catch (Fault& fault) {
        throw Fault{fault.code, fault.text + "\n  " + cached(id + ".ptx")};
    }
    int wanted = atoi(&parsed.target.at(3)), own = 10 * driver.card.major;
    REQUIRE(parsed.version <= 90 + driver.minor, UNSUPPORTED_PTX_VERSION, "PTX %.1f is newer than the driver",
            parsed.version / 10.0);
    REQUIRE(parsed.target.ends_with('a') ? wanted == own : wanted <= own, INVALID_PTX,
            "a module for %s cannot run on sm_%d", parsed.target.c_str(), own);
    std::string report = assemble(id, wanted == own ? parsed.target : format("sm_%d", own));
    CUmodule module = driver.modules.emplace_back(registered(new CUmod_st));
    for (auto& [name, kernel] : parsed.kernels) {
        REQUIRE(kernel.static_shared <= DEFAULT_SHARED, INVALID_PTX, "%s has too much static shared memory",
                name.c_str());
        auto figure =
            [&, own = report.substr(std::min(report.size(), report.find("'" + name + "'")))](const char* pattern) {
                std::smatch match;
                return std::regex_search(own, match, std::regex(pattern)) ? std::stoi(match[1]) : 0;
            };
        u32 room = DEFAULT_SHARED - kernel.static_shared;
        CUfunction function =
            &(module->functions[name] = {std::move(kernel), format("%s %s", name.c_str(), id.c_str()), room,
                                         figure("(\\d+) registers"), figure("(\\d+) bytes spill stores")});
        driver.handles.insert(function), note("load", ptx.size(), function->label);
    }
    return module;
}

void allow_shared(CUfunc_st& f, u32 bytes) {
    REQUIRE(u64(bytes) + f.kernel.static_shared <= u64(driver.card.shared), INVALID_VALUE,
            "%s asks for %u bytes of shared memory", f.label.c_str(), bytes);
    f.max_dynamic_shared = bytes;
}

void set_function_attribute(CUfunc_st& f, CUfunction_attribute which, int value) {
    if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        // This is only a hint, and -1 withdraws it.
        REQUIRE(value >= -1 && value <= 100, INVALID_VALUE, "a carve-out of %d percent", value);
        return;
    }
    SUPPORTED(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    allow_shared(f, value);
}

struct Shape {
    Dim grid, block;
    u32 shared;
};

std::string describe(const CUfunc_st& f, const Shape& shape) {
    auto& [grid, block, _] = shape;
    return format("%s (%u, %u, %u) x (%u, %u, %u)", f.label.c_str(), grid[0], grid[1], grid[2], block[0], block[1],
                  block[2]);
}

void check_limits(const CUfunc_st& f, const Shape& shape) {
    u32 threads = shape.block[0] * shape.block[1] * shape.block[2];
    for (int axis = 0; axis < 3; axis++)
        REQUIRE(shape.grid[axis] - 1 < MAX_GRID[axis] && shape.block[axis] - 1 < MAX_BLOCK[axis] &&
                    threads <= f.kernel.max_threads,
                INVALID_VALUE, "%s is outside the limits of a launch", describe(f, shape).c_str());
    REQUIRE(shape.shared <= f.max_dynamic_shared, INVALID_VALUE, "%s takes %u bytes of shared memory, and may take %u",
            describe(f, shape).c_str(), shape.shared, f.max_dynamic_shared);
    // Each quarter of a multiprocessor has 16,384 registers, which it gives to warps in 256s.
    REQUIRE((f.registers + 7) / 8 * 256 * ((threads + 127) / 128) <= 16384, LAUNCH_OUT_OF_RESOURCES,
            "%s needs %d registers for each thread", describe(f, shape).c_str(), f.registers);
}

std::vector<u8> copy_parameters(const Kernel& kernel, void** arguments) {
    std::vector<u8> parameters(kernel.parameter_bytes);
    for (auto [offset, bytes] : kernel.parameters) memcpy(&parameters[offset], *arguments++, bytes);
    return parameters;
}

void interpret(CUfunc_st& f, const Shape& shape, const std::vector<u8>& parameters, Overlap& overlap) {
    double start = now();
    try {
        f.instructions += run(f.kernel, shape.grid, shape.block, shape.shared, parameters, overlap);
    } catch (Fault& fault) {
        fault.text += "\n  " + cached(f.label.substr(f.label.find(' ') + 1)) + ".ptx";
        throw;
    }
    f.seconds += now() - start;
}

void launch(CUfunc_st& f, const Shape& shape, void** arguments, bool starts_early, CUstream_st& stream) {
    check_limits(f, shape);
    REQUIRE(arguments || f.kernel.parameters.empty(), INVALID_VALUE, "%s is given no arguments", f.label.c_str());
    Work work = {.kind = Work::KERNEL, .function = &f, .starts_early = starts_early};
    if (driver.trace) work.detail = describe(f, shape);
    if (!driver.dry)
        work.run = [&f, shape, parameters = copy_parameters(f.kernel, arguments)](Overlap& overlap) {
            interpret(f, shape, parameters, overlap);
        };
    submit(stream, std::move(work));
}

void launch(CUfunc_st& f, const CUlaunchConfig& config, void** arguments) {
    bool starts_early = false;
    for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
        if (attribute.id == CU_LAUNCH_ATTRIBUTE_IGNORE) continue;
        SUPPORTED(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        starts_early = attribute.value.programmaticStreamSerializationAllowed;
    }
    REQUIRE(!starts_early || driver.card.major >= 9, NOT_SUPPORTED, "programmatic stream serialization needs sm_90");
    Shape shape = {{config.gridDimX, config.gridDimY, config.gridDimZ},
                   {config.blockDimX, config.blockDimY, config.blockDimZ},
                   config.sharedMemBytes};
    launch(f, shape, arguments, starts_early, stream_for_work(config.hStream));
}

}  // namespace

// clang-format off
API(cuModuleLoadData, CURRENT, (CUmodule* module, const void* image), *module = load(static_cast<const char*>(image)))
API(cuModuleGetFunction, ALIVE, (CUfunction* function, CUmodule module, const char* name),
    REQUIRE(valid(module)->functions.count(name), NOT_FOUND, "there is no kernel %s", name),
    *function = &module->functions.at(name))
API(cuFuncSetAttribute, ALIVE, (CUfunction function, CUfunction_attribute which, int value),
    set_function_attribute(*valid(function), which, value))
API(cuLaunchKernel, CURRENT, (CUfunction function, u32 x, u32 y, u32 z, u32 width, u32 height, u32 depth,
                              u32 shared, CUstream stream, void** arguments, void** extra),
    SUPPORTED(!extra),
    launch(*valid(function), {{x, y, z}, {width, height, depth}, shared}, arguments, false, stream_for_work(stream)))
API(cuLaunchKernelEx, CURRENT, (const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra),
    SUPPORTED(!extra), launch(*valid(function), *config, arguments))
// clang-format on
