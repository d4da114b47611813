// `libnvrtc.so`: NVIDIA's compiler behind a cache, by source and options, that outlasts a rebuild of the program.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "cache.h"

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen("libnvrtc.so.13", RTLD_NOW), #name))

namespace {

struct Program {
    std::string source, inputs, ptx;
};

Program& of(nvrtcProgram handle) {
    static std::mutex mutex;
    static auto& programs = *new std::map<nvrtcProgram, Program>;
    std::lock_guard lock(mutex);
    return programs[handle];
}

// Plants faults, to show that a program's checks can fail. Each line of CUDASIM_PLANT is `SIGN|OLD|NEW`: in any source
// that has SIGN, every OLD becomes NEW.
std::string planted(std::string source) {
    std::istringstream lines(setting("CUDASIM_PLANT"));
    for (std::string sign, from, to; getline(lines, sign, '|') && getline(lines, from, '|') && getline(lines, to);) {
        if (from.empty() || source.find(sign) == std::string::npos) continue;
        for (size_t at = 0; (at = source.find(from, at)) != std::string::npos; at += to.size())
            source.replace(at, from.size(), to);
    }
    return source;
}

}  // namespace

nvrtcResult nvrtcCreateProgram(nvrtcProgram* handle, const char* source, const char* name, int count,
                               const char* const* headers, const char* const* names) {
    std::string text = planted(source);
    nvrtcResult result = REAL(nvrtcCreateProgram)(handle, text.c_str(), name, count, headers, names);
    if (result) return result;
    Program& program = of(*handle) = {text, text, ""};
    for (int i = 0; i < count; i++) program.inputs += headers[i];
    return result;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int count, const char* const* options) {
    Program& program = of(handle);
    int major, minor;
    nvrtcVersion(&major, &minor);
    std::string inputs = program.inputs + std::to_string(100 * major + minor);
    for (int i = 0; i < count; i++) inputs += options[i];
    std::string index = digest(inputs) + ".nvrtc";
    if (!(program.ptx = recall(recall(index) + ".ptx")).empty()) return NVRTC_SUCCESS;

    size_t size;
    if (nvrtcResult result = REAL(nvrtcCompileProgram)(handle, count, options)) return result;
    REAL(nvrtcGetPTXSize)(handle, &size), program.ptx.resize(size - 1);
    REAL(nvrtcGetPTX)(handle, program.ptx.data());
    std::string name = digest(program.ptx);
    keep(name + ".cu", program.source), keep(name + ".ptx", program.ptx), keep(index, name);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram handle, size_t* size) {
    return *size = of(handle).ptx.size() + 1, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetPTX(nvrtcProgram handle, char* ptx) { return strcpy(ptx, of(handle).ptx.c_str()), NVRTC_SUCCESS; }
