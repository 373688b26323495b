cmake_minimum_required(VERSION 3.18...4.0)
project(restride LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(NATIVE server/restride_server/engine/native)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE ${NATIVE}/module.cpp ${NATIVE}/program.cpp ${NATIVE}/bounds.cpp)
install(TARGETS _native LIBRARY DESTINATION restride_server/engine)
