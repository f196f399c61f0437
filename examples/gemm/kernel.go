package main

import (
	"errors"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/examples/support/blas"
	"github.com/residency/residency/task"
)

// open opens one device. "auto" prefers CUDA where there is cuBLAS to use on it.
func open(name, kernel string) ([]device.Device, error) {
	if name == "auto" && kernel != "own" {
		if _, err := blas.Find("cuda"); err == nil {
			name = "cuda"
		}
	}
	return backend.Open(name, 1)
}

// chooseKernel returns the product of two tiles, and what to call it. To the tasks, a
// library's product is a kernel like any other.
func chooseKernel(choice string, tf32 bool, info device.Info) (task.Kernel, string, error) {
	src, label := blas.TileSource(), "our own"
	if choice != "own" {
		switch lib, err := blas.Find(info.NativeAPI); {
		case err == nil && tf32 && info.NativeAPI == "cuda":
			src, label = lib.TileSource(blas.TF32), lib.Name+", TF32"
		case err == nil:
			src, label = lib.TileSource(blas.Float32), lib.Name
		case choice == "library" || !errors.Is(err, device.ErrNoDriver):
			return task.Kernel{}, "", fmt.Errorf("-kernel %s: %w", choice, err)
		}
	}
	return task.NewProgram(src).Kernel(blas.TileKernel), label, nil
}
