//! The derive macro behind gpu-nn's `Module`. Use it through that crate.

#![forbid(unsafe_code)]

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Fields, Ident, LitStr, Member, Result, Type, parse_quote};

/// Implements `Module` by visiting every field, under the field's name or position.
///
/// `#[module(rename = "name")]` gives a field another name, and with `""` its parameters are
/// named as if they were the parent's. `#[module(skip)]` leaves a field out. The variants of an
/// enum add nothing to a name, and nor does a variant's only, unnamed field.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    syn::parse(input).and_then(expand).unwrap_or_else(Error::into_compile_error).into()
}

/// A field that is visited.
struct Child<'a> {
    member: Member,
    binding: Ident,
    name: String,
    ty: &'a Type,
}

fn expand(input: DeriveInput) -> Result<TokenStream> {
    refuse_options(&input.attrs)?;
    let variants = match &input.data {
        Data::Struct(data) => vec![(quote!(Self), children(&data.fields, false)?)],
        Data::Enum(data) => {
            let variants =
                data.variants.iter().map(|syn::Variant { attrs, ident, fields, .. }| {
                    refuse_options(attrs)?;
                    let wraps = matches!(fields, Fields::Unnamed(_)) && fields.len() == 1;
                    Ok((quote!(Self::#ident), children(fields, wraps)?))
                });
            variants.collect::<Result<_>>()?
        }
        Data::Union(_) => return Err(Error::new(input.span(), "a union cannot be a Module")),
    };

    let mut generics = input.generics.clone();
    for syn::TypeParam { ident, .. } in input.generics.type_params() {
        let mut visited = variants.iter().flat_map(|(_, children)| children);
        if visited.any(|child| mentions(child.ty.to_token_stream(), ident)) {
            generics.make_where_clause().predicates.push(parse_quote!(#ident: ::gpu_nn::Module));
        }
    }

    let arms = |call: &dyn Fn(&Child<'_>) -> TokenStream| -> TokenStream {
        let arms = variants.iter().map(|(path, children)| {
            let members = children.iter().map(|child| &child.member);
            let bindings = children.iter().map(|child| &child.binding);
            let calls = children.iter().map(call);
            quote!(#path { #(#members: #bindings,)* .. } => { #(#calls;)* })
        });
        arms.collect()
    };
    // With the span of its type, a field that is not a module is where the compiler points.
    let visit = arms(&|Child { binding, name, ty, .. }| {
        let visitor = quote!(visitor);
        quote_spanned!(ty.span()=> ::gpu_nn::Visitor::child::<#ty>(#visitor, #name, #binding))
    });
    let visit_mut = arms(&|Child { binding, ty, .. }| {
        let visit = quote!(visit);
        quote_spanned!(ty.span()=> <#ty as ::gpu_nn::Module>::visit_mut(#binding, #visit))
    });

    let (name, (parameters, arguments, bounds)) = (&input.ident, generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #parameters ::gpu_nn::Module for #name #arguments #bounds {
            fn visit(&self, visitor: &mut ::gpu_nn::Visitor<'_>) {
                match self { #visit }
            }

            fn visit_mut(&mut self, visit: &mut dyn ::core::ops::FnMut(&mut ::gpu_nn::Parameter)) {
                match self { #visit_mut }
            }
        }
    })
}

/// The fields that are not skipped. If the parent only `wraps` them, they have no name by default.
fn children(fields: &Fields, wraps: bool) -> Result<Vec<Child<'_>>> {
    let mut children: Vec<Child<'_>> = Vec::new();
    for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let mut skipped = false;
        let mut name = match &field.ident {
            Some(ident) => ident.unraw().to_string(),
            None if wraps => String::new(),
            None => index.to_string(),
        };
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module"))
        {
            attribute.parse_nested_meta(|option| {
                if option.path.is_ident("skip") {
                    skipped = true;
                } else if option.path.is_ident("rename") {
                    name = option.value()?.parse::<LitStr>()?.value();
                } else {
                    return Err(option.error("expected `skip` or `rename = \"...\"`"));
                }
                Ok(())
            })?;
        }
        if skipped {
            continue;
        }
        if !name.is_empty() && children.iter().any(|child| child.name == name) {
            return Err(Error::new(field.span(), format!("two fields have the name `{name}`")));
        }
        children.push(Child {
            member,
            binding: format_ident!("field{index}"),
            name,
            ty: &field.ty,
        });
    }
    Ok(children)
}

fn refuse_options(attributes: &[syn::Attribute]) -> Result<()> {
    match attributes.iter().find(|attribute| attribute.path().is_ident("module")) {
        Some(attribute) => Err(Error::new(attribute.span(), "`#[module(..)]` belongs on a field")),
        None => Ok(()),
    }
}

fn mentions(tokens: TokenStream, wanted: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == *wanted,
        TokenTree::Group(group) => mentions(group.stream(), wanted),
        _ => false,
    })
}
