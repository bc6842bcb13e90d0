{
  description = "narrowbench's host tools: nix develop -c nox -s bench-vllm";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-25.11";

  outputs = { self, nixpkgs }: {
    devShells = nixpkgs.lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (system:
      let pkgs = nixpkgs.legacyPackages.${system};
      in {
        # nox installs narrowbench's own dependencies, and the locks supply CUDA. mkShell has g++.
        default = pkgs.mkShell {
          packages = [ (pkgs.python312.withPackages (python: [ python.nox ])) pkgs.git pkgs.ninja ];

          # Nix's loader does not search the host's folders. Wheels get their libraries from Nix,
          # and the driver's are linked one by one, so that the host's libc stays out.
          shellHook = ''
            unset PYTHONPATH
            driver="''${XDG_CACHE_HOME:-$HOME/.cache}/narrowbench/driver-$(uname -n)"
            mkdir -p "$driver"
            for library in $(/sbin/ldconfig -p 2>/dev/null \
                | awk '/lib(cuda\.|nvidia-).*\(libc6,[^)]*64/ { print $NF }'); do
              ln -sfn "$library" "$driver/"
            done
            export LD_LIBRARY_PATH="${
              nixpkgs.lib.makeLibraryPath [ pkgs.stdenv.cc.cc.lib pkgs.zlib pkgs.numactl ]
            }:/run/opengl-driver/lib:$driver"
            # Triton would ask /sbin/ldconfig, which NixOS lacks. It takes one folder.
            export TRITON_LIBCUDA_PATH="$driver"
            if [ -e /run/opengl-driver/lib/libcuda.so.1 ]; then
              TRITON_LIBCUDA_PATH=/run/opengl-driver/lib
            fi
          '';
        };
      });
  };
}
