// Letters between the processes of one machine, as files in a folder that they share.
#pragma once
#include <filesystem>
#include <optional>

#include "sim.h"

class Mail {
   public:
    Mail(std::filesystem::path folder, int own) : folder(std::move(folder)), own(own) {}

    static std::string new_folder();

    // Whether it was sent. A reader sees all of a letter or none of it.
    bool send(u64 number, int to, const std::string& letter) const;
    // Each letter can be taken once.
    std::optional<std::string> take(u64 number, int from) const;
    // Drops the letters to this process. The last to leave removes the folder.
    void leave() const;

   private:
    std::filesystem::path path_of(u64 number, int from, int to) const;

    std::filesystem::path folder;
    int own;
};
