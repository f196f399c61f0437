package clmem

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/cl"
)

// No device.Arg is of these kinds.
const (
	imageParam   check.ParamKind = "an image"
	pipeParam    check.ParamKind = "a pipe"
	samplerParam check.ParamKind = "a sampler"
	queueParam   check.ParamKind = "a queue"
)

// A param is what is known about a parameter of a kernel.
type param struct {
	kind check.ParamKind // empty if nothing is
	valueType
}

// A valueType is the type of a parameter that takes a value. Saved binaries hold it as JSON.
// A field that is zero is unknown.
type valueType struct {
	Name    string `json:",omitempty"` // as the source spells it
	Builtin string `json:",omitempty"` // the scalar or vector that the name stands for
	Size    int    `json:",omitempty"`
}

// vague reports whether the kernel's source could tell more about p.
func (p param) vague() bool { return p.kind == "" || p.kind == check.Value && p.Size == 0 }

// forChecks returns p in the form that launches are checked against.
func (p param) forChecks() check.Param {
	c := check.Param{Kind: p.kind, Type: p.Name, Size: p.Size, Class: builtinNamed(p.Builtin).class}
	switch {
	case p.Builtin == "" && p.Size > 0:
		c.Type = fmt.Sprintf("%s (%d bytes)", p.Name, p.Size)
	case p.Builtin != "" && p.Builtin != builtinNamed(p.Name).name:
		c.Type = fmt.Sprintf("%s (%s)", p.Name, p.Builtin)
	}
	return c
}

// params finds what each parameter of a kernel takes. Drivers do not check: they follow an
// eight-byte value, or a buffer, as if it were the handle that they want, and read an integer's
// bits as a float. Trying arguments to see which are refused crashes some of them.
func (m *module) params(name string, k cl.Kernel) ([]param, error) {
	n, err := k.NumArgs()
	if err != nil {
		return nil, err
	}
	params := make([]param, n)
	for i := range params {
		if p, err := k.Param(i); err == nil { // a binary need not describe them
			params[i] = paramOf(p)
		}
	}
	if !m.undescribed {
		m.resolveNames(params)
		return params, nil
	}
	// The label and the source know what a typedef stands for, and the driver does not.
	overlay(params, m.label.params(name))
	if slices.ContainsFunc(params, param.vague) {
		overlay(params, m.sourceParams(name))
	}
	return params, nil
}

// overlay replaces each vague element of params by what another account of the kernel says.
func overlay(params, other []param) {
	if len(other) != len(params) {
		return
	}
	for i, p := range params {
		if p.vague() {
			params[i] = param{cmp.Or(other[i].kind, p.kind), cmp.Or(other[i].valueType, p.valueType)}
		}
	}
}

// noParams matches the declaration of a kernel that has no parameters, and gives what precedes
// and what follows their place.
var noParams = regexp.MustCompile(`(\b(?:__)?kernel\b[^;{}]*?\w\s*\()\s*(?:void\s*)?(\)\s*[{;])`)

// sourceParams describes a kernel by building the module's source again, with a parameter
// for each kernel that has none, since NVIDIA's compiler describes nothing otherwise. It
// returns nil if that fails: the module runs without it.
func (m *module) sourceParams(name string) (params []param) {
	if m.source != "" {
		padded := noParams.ReplaceAllString(m.source, "${1}int residency_unused${2}")
		m.twin, _ = m.driver.compileWith(padded, withParamInfo(m.options))
		m.source = "" // one try is enough
	}
	if m.twin != nil {
		_ = m.twin.withKernel(name, func(k cl.Kernel) (err error) {
			params, err = m.twin.params(name, k)
			return err
		})
	}
	return params
}

func paramOf(p cl.Param) param {
	kind := kindOf(p)
	if kind != check.Value {
		return param{kind: kind}
	}
	b := builtinNamed(p.Type)
	return param{kind, valueType{p.Type, b.name, b.size}}
}

func kindOf(p cl.Param) check.ParamKind {
	switch {
	case p.HasAccess && strings.HasPrefix(p.Type, "image"):
		return imageParam
	case p.Pipe:
		return pipeParam
	case p.HasAccess && !strings.Contains(p.Type, "*"): // a driver need not say which
		return imageParam + " or " + pipeParam
	case p.Type == "sampler_t":
		return samplerParam
	case p.Type == "queue_t":
		return queueParam
	case p.Space == cl.Private:
		return check.Value
	case p.Space == cl.Local:
		return check.Local
	}
	return check.Memory
}
