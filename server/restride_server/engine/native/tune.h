#pragma once
#include <cstdlib>
#define TUNE(name, value) (std::getenv("T_" #name) ? std::atol(std::getenv("T_" #name)) : Index(value))
