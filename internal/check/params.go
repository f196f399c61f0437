package check

import (
	"fmt"
	"reflect"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/number"
)

// A ParamKind is what a kernel's parameter takes. Saved OpenCL binaries hold these strings. A
// backend may add kinds that no device.Arg has, such as an image.
type ParamKind string

// The kinds of a device.Arg.
const (
	Memory ParamKind = "memory"
	Value  ParamKind = "a value"
	Local  ParamKind = "local memory"
)

// A Param is what a backend knows about a parameter of a kernel. A field that is zero is
// unknown, and admits any argument.
type Param struct {
	Kind  ParamKind
	Type  string // as the kernel spells it, for errors
	Size  int
	Class number.Class
}

// A Described is a device.Kernel that knows its parameters.
type Described interface {
	// Params has one element for each parameter, or is nil if even their number is unknown.
	Params() []Param
}

// Given is as much of an argument as is known before its memory is.
type Given struct {
	Kind ParamKind
	Size int          // of a value
	Type reflect.Kind // as in device.Arg
}

// Args refuses arguments that a kernel would misread. There are at least as many as params.
func Args(kernel string, params []Param, args []device.Arg) error {
	for i := range params {
		g := Given{Kind: Memory}
		if a := &args[i]; a.Value != nil {
			g = Given{Value, len(a.Value), a.Type}
		} else if a.Local > 0 {
			g.Kind = Local
		}
		if err := params[i].Admit(kernel, i, g); err != nil {
			return err
		}
	}
	return nil
}

// Admit refuses g as argument i of a kernel if the kernel would misread it.
func (p *Param) Admit(kernel string, i int, g Given) error {
	if p.Kind != "" && p.Kind != g.Kind {
		return invalid("kernel %s takes %s as argument %d, but was given %s", kernel, p.Kind, i, g.Kind)
	}
	if size, class := g.passedAs(); (p.Size == 0 || p.Size == size) && p.Class.Suits(class) {
		return nil
	}
	return invalid("argument %d of kernel %s: it takes %s, but was given %s", i, kernel, p.Type, g.String())
}

// passedAs describes g for a backend whose parameters are all values, as CUDA's are. There,
// memory is an address, and local memory is an offset.
func (g Given) passedAs() (size int, class number.Class) {
	switch g.Kind {
	case Value:
		return g.Size, number.ClassOf(g.Type)
	case Local:
		return 4, number.Integer
	}
	return 8, number.Integer
}

func (g Given) String() string {
	switch {
	case g.Kind != Value:
		return string(g.Kind)
	case g.Type == reflect.Invalid:
		return fmt.Sprintf("a value of %d bytes", g.Size)
	}
	return fmt.Sprintf("a value of %d bytes (%v)", g.Size, g.Type)
}
