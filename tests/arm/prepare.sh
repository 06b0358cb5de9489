#!/usr/bin/env bash
# Fills a folder with an emulated Arm machine: Debian's arm64 Python, our dependencies' wheels, and qemu.
# Needs Debian's apt, but no root. Usage: prepare.sh FOLDER PYTHON
# FOLDER/bin/python then runs as the processor that QEMU_CPU and QEMU_LD_PREFIX name: see test_emulated.py.
set -euo pipefail
folder=$(realpath -m "$1")
python=$2
project=$(realpath "$(dirname "$0")/../..")
rm -rf "$folder"
mkdir -p "$folder"

# unpack ARCHITECTURE TARGET PACKAGE...
unpack() {
  local state=$folder/apt
  mkdir -p "$state/lists/partial" "$state/archives/partial"
  touch "$state/status"
  local apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::State=$state"
    -o "Dir::State::Status=$state/status" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends "${@:3}"
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$2"; done
  rm -r "$state"
}
unpack arm64 "$folder/system" python3 libstdc++6
unpack "$(dpkg --print-architecture)" "$folder/emulator" qemu-user-static

version=$(basename "$(realpath "$folder/system/usr/bin/python3")")
platforms=()
for glibc in 2014 _2_{17..34}; do platforms+=(--platform "manylinux${glibc}_aarch64"); done
"$python" -m pip install --quiet --no-warn-conflicts --constraint "$project/constraints.txt" \
  --target "$folder/packages" --python-version "${version#python}" "${platforms[@]}" --only-binary :all: \
  "$project" pytest hypothesis
rm -r "$folder"/packages/{pipelines,architectures,dataprocessing,kvcache}

# processor NAME IMPLEMENTER PART FEATURES: qemu prefers a file under its prefix, so MAX reads this processor's.
processor() {
  mkdir -p "$folder/$1/proc"
  ln -s "$folder"/system/{lib,usr} "$folder/$1"
  printf 'processor\t: 0\nFeatures\t: %s\nCPU implementer\t: %s\nCPU architecture: 8\nCPU part\t: %s\n' \
    "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc $4" "$2" "$3" >"$folder/$1/proc/cpuinfo"
}
processor neoverse-n1 0x41 0xd0c asimddp
processor ampere1 0xc0 0xac3 "asimddp i8mm bf16"

# launcher PATH PROGRAM [QEMU'S OPTION]...: Linux starts no Arm program by itself, so a script takes its place.
launcher() {
  printf '#!/usr/bin/env bash\nexec %s"$@"\n' \
    "$(printf '%q ' "$folder/emulator/usr/bin/qemu-aarch64-static" "${@:3}" "$2")" >"$1"
  chmod +x "$1"
}
for tool in mojo lld; do
  path=$folder/packages/modular/bin/$tool
  mkdir -p "$folder/packages/modular/arm"
  mv "$path" "$folder/packages/modular/arm/$tool"
  launcher "$path" "$folder/packages/modular/arm/$tool"
done
mkdir -p "$folder/bin" "$folder/lib/$version/site-packages"
launcher "$folder/bin/python" "$folder/system/usr/bin/$version" -0 "$folder/bin/python"
echo "home = $folder/system/usr/bin" >"$folder/pyvenv.cfg"
printf '%s\n' "$project" "$folder/packages" >"$folder/lib/$version/site-packages/paths.pth"
