package cu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/dl"
	"github.com/residency/residency/internal/sigguard"
)

// A Compiler is NVRTC, 11.2 or later. It is immutable, and needs no context.
type Compiler struct {
	version, errorString, countArchs, archs, create, destroy, compile,
	logSize, log, cubinSize, cubin, ptxSize, ptx dl.Proc
}

// FindCompiler returns the first NVRTC that can compile for a compute capability, and
// whose output a driver of the given Version can load, or nil.
func FindCompiler(driverVersion, capability int) *Compiler {
	defer sigguard.Enter().Leave()
	for _, name := range compilerNames() {
		c := new(Compiler)
		lib, err := dl.Open(name)
		if err != nil || lib.Bind(c.symbols()) != nil {
			continue
		}
		if major, err := c.major(); err != nil || major > driverVersion/1000 {
			continue
		}
		if _, err := c.target(capability); err == nil { // each major version drops old devices
			return c
		}
	}
	return nil
}

func (c *Compiler) major() (int, error) {
	f := dl.NewFrame()
	defer f.Free()
	err := c.call(f, &c.version, f.Word(0), f.Word(1))
	return int(f.Words[0]), err
}

func compilerNames() []string {
	if runtime.GOOS == "windows" {
		return toolkitPaths([]string{"nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"})
	}
	return toolkitPaths([]string{"libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"})
}

// toolkitPaths returns where to look for a library of the CUDA toolkit that has one of the
// given names: the toolkit that the user named, then the loader's own search, then the usual
// place, then toolkits that are installed beside the usual one.
func toolkitPaths(files []string) []string {
	within, usual := []string{"lib64", "lib"}, []string{"/usr/local/cuda/lib64"}
	beside, _ := filepath.Glob("/usr/local/cuda-*/lib64") // fails only for a bad pattern
	if runtime.GOOS == "windows" {
		within, usual, beside = []string{`bin\x64`, "bin"}, nil, nil
		if root := os.Getenv("CUDA_PATH"); root != "" {
			beside, _ = filepath.Glob(filepath.Join(root, "..", "v*", "bin"))
		}
	}
	slices.Reverse(beside) // the newest major version first
	var dirs, names []string
	for _, root := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH")} {
		for _, sub := range within {
			if root != "" {
				dirs = append(dirs, filepath.Join(root, sub))
			}
		}
	}
	for _, dir := range slices.Concat(dirs, []string{""}, usual, beside) {
		for _, file := range files {
			names = append(names, filepath.Join(dir, file))
		}
	}
	return names
}

func (c *Compiler) symbols() map[string]*dl.Proc {
	return map[string]*dl.Proc{
		"nvrtcVersion":              &c.version,
		"nvrtcGetErrorString":       &c.errorString,
		"nvrtcGetNumSupportedArchs": &c.countArchs,
		"nvrtcGetSupportedArchs":    &c.archs,
		"nvrtcCreateProgram":        &c.create,
		"nvrtcDestroyProgram":       &c.destroy,
		"nvrtcCompileProgram":       &c.compile,
		"nvrtcGetProgramLogSize":    &c.logSize,
		"nvrtcGetProgramLog":        &c.log,
		"nvrtcGetCUBINSize":         &c.cubinSize,
		"nvrtcGetCUBIN":             &c.cubin,
		"nvrtcGetPTXSize":           &c.ptxSize,
		"nvrtcGetPTX":               &c.ptx,
	}
}

func (c *Compiler) call(f *dl.Frame, p *dl.Proc, args ...uintptr) error {
	code := int32(f.Call(p, args...))
	if code == 0 {
		return nil
	}
	return &device.CallError{Call: p.Name, Code: int(code), Name: dl.Text(f.Call(&c.errorString, uintptr(code)))}
}

// Output is compiled CUDA C.
type Output struct {
	Image []byte // for LoadModule
	PTX   string // what the image was made from
}

// Compile compiles CUDA C, in several calls. Unless the
// options name an architecture, it is for a compute capability: 90 for 9.0.
func (c *Compiler) Compile(source string, options []string, capability int) (out Output, log string, err error) {
	if !slices.ContainsFunc(options, namesArchitecture) {
		target, err := c.target(capability)
		if err != nil {
			return out, "", err
		}
		options = append([]string{"--gpu-architecture=" + target}, options...)
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	argv := make([]unsafe.Pointer, len(options))
	for i, option := range options {
		argv[i] = dl.CString(option)
		pinner.Pin(argv[i])
	}

	f := dl.NewFrame()
	defer f.Free()
	if err := c.call(f, &c.create, f.Word(0), f.Ref(dl.CString(source)), f.Ref(dl.CString("source.cu")), 0, 0, 0); err != nil {
		return out, "", err
	}
	defer f.Call(&c.destroy, f.Word(0)) // fails only for a null program
	program := f.Words[0]
	if err := c.call(f, &c.compile, program, uintptr(len(argv)), dl.Slice(f, argv)); err != nil {
		text, _ := c.output(program, &c.logSize, &c.log) // the error stands without it
		return out, dl.GoString(text), err
	}
	if out.Image, err = c.output(program, &c.cubinSize, &c.cubin); err != nil {
		return out, "", err
	}
	ptx, err := c.output(program, &c.ptxSize, &c.ptx)
	if out.PTX = dl.GoString(ptx); len(out.Image) > 0 {
		return out, "", nil // machine code runs without its PTX
	}
	out.Image = ptx
	return out, "", err
}

func namesArchitecture(option string) bool {
	return strings.HasPrefix(option, "-arch") || strings.HasPrefix(option, "--gpu-architecture")
}

// target prefers machine code, as a driver refuses the PTX of a newer toolkit. For
// a device that is newer than the compiler, it falls back on the newest PTX.
func (c *Compiler) target(capability int) (string, error) {
	f := dl.NewFrame()
	defer f.Free()
	if err := c.call(f, &c.countArchs, f.Word(0)); err != nil {
		return "", err
	}
	archs := make([]int32, f.Words[0])
	if err := c.call(f, &c.archs, dl.Slice(f, archs)); err != nil {
		return "", err
	}
	archs = slices.DeleteFunc(archs, func(a int32) bool { return int(a) > capability })
	switch {
	case len(archs) == 0:
		return "", fmt.Errorf("%w: NVRTC has dropped compute capability %d", errors.ErrUnsupported, capability)
	case int(slices.Max(archs)) == capability:
		return fmt.Sprintf("sm_%d", capability), nil
	}
	return fmt.Sprintf("compute_%d", slices.Max(archs)), nil
}

// output fetches one of a program's results.
func (c *Compiler) output(program uintptr, size, read *dl.Proc) ([]byte, error) {
	f := dl.NewFrame()
	defer f.Free()
	if err := c.call(f, size, program, f.Word(0)); err != nil || f.Words[0] == 0 {
		return nil, err
	}
	b := make([]byte, f.Words[0])
	return b, c.call(f, read, program, dl.Slice(f, b))
}
