# shellcheck shell=bash
# Sourced by the scripts in this directory: where the lab and Kubernetes' binaries are.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export LAB_DIR=${LAB_DIR:-${TMPDIR:-/tmp}/k8s-lab}
export LAB_TOOLS=${LAB_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/k8s-lab}
PATH=$PATH:/usr/sbin:/sbin

if [[ -n ${LAB_K8S:-} ]]; then
  K8S=$LAB_K8S
  PATH=$LAB_TOOLS/$K8S/bin:$PATH
else
  PATH=${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$PATH
  # What is missing beside a kube-apiserver at hand is fetched in its version.
  K8S=${LAB_K8S_FOUND:-$(kube-apiserver --version 2>/dev/null | grep -oE '1\.[0-9]+' | head -n1)} || true
  K8S=${K8S:-1.34}
  export LAB_K8S_FOUND=$K8S
  PATH=$PATH:$LAB_TOOLS/$K8S/bin
fi
export PATH

as_root() {
  if ((EUID == 0)); then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# hack/lab, or hack/kubeadm-lab if LAB_SCRIPT names that.
lab() { as_root "$ROOT/hack/${LAB_SCRIPT:-lab}" "$@"; }

# The line in a registry's htpasswd file for user lab with password lab.
# shellcheck disable=SC2016,SC2034
REGISTRY_USER='lab:$2b$04$abcdefghijklmnopqrstuuBma4em9AU5Wse0h3BzRWqUYtwFfWqNy'

# Writes LAB_DIR/NAME.kubeconfig, for the certificate LAB_DIR/pki/NAME.crt.
write_kubeconfig() { # NAME SERVER
  cat >"$LAB_DIR/$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: lab
clusters: [{name: lab, cluster: {server: "$2", certificate-authority: $LAB_DIR/pki/ca.crt}}]
users: [{name: lab, user: {client-certificate: $LAB_DIR/pki/$1.crt, client-key: $LAB_DIR/pki/$1.key}}]
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
YAML
}

programs() { grep -oE '"executable":"[^"]+"' | cut -d'"' -f4; }

# Builds with cargo, and prints the path of the last program that it made.
built() { # CARGO_ARGUMENTS...
  (cd "$ROOT" && cargo "$@" --locked --message-format json-render-diagnostics) | programs
}

# Packed relocations save each process a megabyte. They need glibc 2.36, and the image holds this machine's.
# The linker script needs the kind of mangled names that include a generic function's types.
release_binary() {
  local flags=()
  if printf '%s\n' "glibc 2.36" "$(getconf GNU_LIBC_VERSION)" | sort -VC; then
    flags=(-C 'link-arg=-Wl,-z,pack-relative-relocs')
    flags+=(-C symbol-mangling-version=v0 -C "link-arg=-T$ROOT/hack/linker/layout.ld")
  fi
  (cd "$ROOT" && cargo rustc --release --locked --bin holdfast --message-format json-render-diagnostics -- "${flags[@]}") | programs
}

# Starts a cluster with the named nodes, such as worker-1 and edge-1.
start_lab() {
  local node pids=()
  lab up
  for node; do
    lab "${node%-*}" "${node#*-}" &
    pids+=($!)
  done
  for node in "${pids[@]}"; do wait "$node"; done
}

label_edges() { lab in cloud kubectl label --overwrite node "$@" openyurt.io/is-edge-worker=true >/dev/null; }

require_no_running_lab() {
  local namespace
  for namespace in lab-cloud=lab kadm-wan=kubeadm-lab; do
    [[ -e /run/netns/${namespace%=*} ]] || continue
    echo "A lab is running already; stop it with hack/${namespace#*=} down." >&2
    exit 1
  done
}

# Prints the comment at the top of the script.
usage() {
  sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2
  exit 2
}
