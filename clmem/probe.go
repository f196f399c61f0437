package clmem

import (
	"fmt"
	"slices"
	"strings"

	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/cl"
)

// Drivers describe a parameter of a struct or of a typedef only by that name, though it may
// stand for a float, or for a sampler. Only the compiler knows. So the source is built again,
// followed by kernels whose required group sizes are the answers.

// resolveNames completes those of params whose type is only a name. It builds at most once,
// and not at all for names that the module has met before.
func (m *module) resolveNames(params []param) {
	var names []string
	for _, p := range params {
		if _, met := m.named[p.Name]; p.vague() && p.Name != "" && !met && !slices.Contains(names, p.Name) {
			names = append(names, p.Name)
			m.named[p.Name] = p // which stands if the probe fails
		}
	}
	if len(names) > 0 {
		m.probe(names)
	}
	for i, p := range params {
		if resolved, ok := m.named[p.Name]; ok {
			params[i] = resolved
		}
	}
}

// The answers to RESIDENCY_WHICH. Builtins follow, in their order.
const (
	isOther = iota
	isSampler
	isQueue
	isBuiltin
)

// answerLimit keeps each answer a group size that every compiler accepts.
const answerLimit = 128

// probe records in m.named what the compiler says about each type.
func (m *module) probe(names []string) {
	var questions []string
	for _, name := range names {
		questions = append(questions, "RESIDENCY_WHICH("+name+")",
			fmt.Sprintf("sizeof(%s) / %d", name, answerLimit), fmt.Sprintf("sizeof(%s) %% %d", name, answerLimit))
	}
	answers, err := m.ask(whichMacro(), questions)
	if err != nil {
		return
	}
	for i, name := range names {
		which, size := answers[3*i], answers[3*i+1]*answerLimit+answers[3*i+2]
		switch {
		case which == isSampler:
			m.named[name] = param{kind: samplerParam}
		case which == isQueue:
			m.named[name] = param{kind: queueParam}
		case which >= isBuiltin && which < isBuiltin+len(builtins):
			m.named[name] = param{check.Value, valueType{name, builtins[which-isBuiltin].name, size}}
		default:
			m.named[name] = param{check.Value, valueType{Name: name, Size: size}}
		}
	}
}

// whichMacro defines RESIDENCY_WHICH(T), which tells what the type T is.
func whichMacro() string {
	var text, choice strings.Builder
	add := func(answer int, typeName, exists string) {
		// The source may have made "float" a macro for another type.
		fmt.Fprintf(&text, `
#undef %[2]s
#if %[3]s
#define RESIDENCY_IS_%[1]d(T) __builtin_types_compatible_p(T, %[2]s)
#else
#define RESIDENCY_IS_%[1]d(T) 0
#endif`, answer, typeName, exists)
		fmt.Fprintf(&choice, "RESIDENCY_IS_%[1]d(T) ? %[1]d : ", answer)
	}
	add(isSampler, "sampler_t", "1")
	add(isQueue, "queue_t", "__OPENCL_C_VERSION__ == 200 || defined(__opencl_c_device_enqueue)")
	for i, b := range builtins {
		exists := "1"
		if b.extension != "" {
			exists = "defined(" + b.extension + ")"
			fmt.Fprintf(&text, "\n#if %s\n#pragma OPENCL EXTENSION %s : enable\n#endif", exists, b.extension)
		}
		add(isBuiltin+i, b.name, exists)
	}
	return fmt.Sprintf("%s\n#define RESIDENCY_WHICH(T) (%s%d)\n", &text, &choice, isOther)
}

// ask returns the values of constant expressions, as they are after the source and a preamble.
func (m *module) ask(preamble string, questions []string) ([]int, error) {
	text := []string{m.source, preamble}
	for i, q := range questions { // NVIDIA's compiler describes nothing if a kernel has no parameter
		text = append(text, fmt.Sprintf(
			"__kernel __attribute__((reqd_work_group_size(1 + (%s), 1, 1))) void residency_probe%d(int residency_unused) {}", q, i))
	}
	p, err := m.driver.compile(strings.Join(text, "\n"), m.options)
	if err != nil {
		return nil, err
	}
	defer func() { _ = p.Release() }() // the answers stand
	answers := make([]int, len(questions))
	for i := range answers {
		err := p.withKernel(fmt.Sprint("residency_probe", i), func(k cl.Kernel) error {
			group, err := k.RequiredGroup(m.driver.id)
			answers[i] = max(group[0]-1, 0) // a driver that does not say gives zero
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return answers, nil
}
