#!/bin/sh
# usage: runtime-packages.sh VARIANT
# Installs what a container needs beside a package. deploy/Dockerfile runs this.
set -eu

# On a GPU, Triton and the engines compile their kernels when they first need them.
case $1 in cpu | gguf) compilers='' ;; *) compilers=g++ ;; esac
apt-get update
apt-get install -y --no-install-recommends ca-certificates curl $compilers
rm -rf /var/lib/apt/lists/*
