package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"
)

// The program must print what the transformers library would, in float32 and with greedy
// decoding. That library reads hundreds of settings, and each release adds some, so a list of
// those to refuse would never be complete. The rule is the reverse: a setting is followed, or is
// known to be harmless, or is null. Any other is refused by name.

var errModel = errors.New("cannot use the model")

// decodeSettings applies that rule to a JSON object. The settings that are followed are the
// fields of the struct that into points to, by their tags or else in lower case.
//
// harmless lists the others, with spaces between them. A name alone, in which * matches
// anything, has no effect on the text. A name=value has none at that JSON value.
func decodeSettings(text []byte, into any, harmless string) error {
	var settings map[string]json.RawMessage
	if err := json.Unmarshal(text, &settings); err != nil {
		return err
	}
	target := reflect.ValueOf(into).Elem()
	for _, f := range reflect.VisibleFields(target.Type()) {
		tag, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		name := cmp.Or(tag, strings.ToLower(f.Name))
		if value, ok := settings[name]; ok && f.IsExported() {
			if err := json.Unmarshal(value, target.FieldByIndex(f.Index).Addr().Interface()); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			delete(settings, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if value := settings[name]; !isHarmless(name, value, harmless) {
			return fmt.Errorf("%s is %.60s, which this program does not follow; remove the setting to run without it",
				name, bytes.Join(bytes.Fields(value), []byte(" ")))
		}
	}
	return nil
}

func isHarmless(name string, value []byte, harmless string) bool {
	for entry := range strings.FieldsSeq(harmless) {
		pattern, only, limited := strings.Cut(entry, "=")
		if matches, _ := path.Match(pattern, name); matches && (!limited || sameJSON(value, []byte(only))) {
			return true
		}
	}
	return string(value) == "null"
}

// sameJSON compares values and not their spelling, so that 1 equals 1.0.
func sameJSON(a, b []byte) bool {
	var x, y any
	return json.Unmarshal(a, &x) == nil && json.Unmarshal(b, &y) == nil && reflect.DeepEqual(x, y)
}

// readSettings is decodeSettings for a file.
func readSettings(file string, into any, harmless string) error {
	return readFile(file, func(text []byte) error { return decodeSettings(text, into, harmless) })
}

// readJSON is for a file that holds a table, and no settings.
func readJSON(file string, into any) error {
	return readFile(file, func(text []byte) error { return json.Unmarshal(text, into) })
}

func readFile(file string, decode func(text []byte) error) error {
	text, err := os.ReadFile(file)
	if err != nil {
		return fmt.Errorf("%w: %w", errModel, err)
	}
	if !utf8.Valid(text) { // package json would replace the bytes, and so change a token
		return fmt.Errorf("%w: %s: it is not saved as UTF-8", errModel, file)
	}
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	if err := decode(text); err != nil {
		if syntax := new(json.SyntaxError); errors.As(err, &syntax) {
			err = fmt.Errorf("line %d: %w", 1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
		}
		return fmt.Errorf("%w: %s: %w", errModel, file, err)
	}
	return nil
}

// unlessMissing drops the error of a file that a folder need not have.
func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
