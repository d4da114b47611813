// See mail.h. A letter is named for its receiver, its sender and its number.
#include "mail.h"

#include <fstream>
#include <sstream>

namespace fs = std::filesystem;

std::string Mail::new_folder() {
    std::string name = "/tmp/cudasim-nccl-XXXXXX";
    REQUIRE(mkdtemp(name.data()), OPERATING_SYSTEM, "cannot make %s", name.c_str());
    return name;
}

fs::path Mail::path_of(u64 number, int from, int to) const { return folder / format("%d-%d-%llu", to, from, number); }

bool Mail::send(u64 number, int to, const std::string& letter) const {
    fs::path draft = folder / format("draft-%d", own);
    if (!(std::ofstream(draft, std::ios::binary) << letter << std::flush)) return false;
    std::error_code failure;
    fs::rename(draft, path_of(number, own, to), failure);
    return !failure;
}

std::optional<std::string> Mail::take(u64 number, int from) const {
    fs::path path = path_of(number, from, own);
    std::ifstream file(path, std::ios::binary);
    if (!file) return {};
    std::ostringstream letter;
    letter << file.rdbuf();
    std::error_code ignored;
    fs::remove(path, ignored);
    return letter.str();
}

void Mail::leave() const {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(folder, ignored))
        if (entry.path().filename().string().starts_with(format("%d-", own))) fs::remove(entry.path(), ignored);
    fs::remove(folder, ignored);
}
